/* An ordinary MPI program: allreduce at sizes on both sides of the rendezvous threshold, with every
 * element checked on every rank. */
#include <mpi.h>
#include <stdio.h>

enum { MOST_ELEMENTS = 1 << 18 };

static long mine[MOST_ELEMENTS], sums[MOST_ELEMENTS];

int main(int argc, char **argv)
{
	int rank, ranks;
	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);

	for (long count = 1; count <= MOST_ELEMENTS; count *= 8) {
		for (long i = 0; i < count; i++)
			mine[i] = (rank + 1) * (count + i);
		MPI_Allreduce(mine, sums, count, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
		for (long i = 0; i < count; i++) {
			if (sums[i] != ranks * (ranks + 1) / 2 * (count + i)) {
				fprintf(stderr, "rank %d: element %ld of %ld is wrong\n", rank, i, count);
				MPI_Abort(MPI_COMM_WORLD, 1);
			}
		}
	}
	printf("rank %d of %d has the right sums\n", rank, ranks);
	return MPI_Finalize();
}
