/* An ordinary MPI program: allreduce at sizes on both sides of the rendezvous threshold, with every
 * element checked on every rank. Its buffers come and go, under the registration caches. */
#include <malloc.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum { MOST_ELEMENTS = 1 << 18, ROUNDS = 4 };

static void check_sums(int rank, int ranks, long count)
{
	long *mine = calloc(count, sizeof(long)), *sums = calloc(count, sizeof(long));
	for (long i = 0; i < count; i++)
		mine[i] = (rank + 1) * (count + i);
	MPI_Allreduce(mine, sums, count, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
	for (long i = 0; i < count; i++) {
		if (sums[i] != ranks * (ranks + 1) / 2 * (count + i)) {
			fprintf(stderr, "rank %d: element %ld of %ld is wrong\n", rank, i, count);
			MPI_Abort(MPI_COMM_WORLD, 1);
		}
	}
	free(mine);
	free(sums);
}

int main(int argc, char **argv)
{
	int rank, ranks;
	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);

	for (int round = 0; round < ROUNDS; round++) {
		for (long count = 1; count <= MOST_ELEMENTS; count *= 8)
			check_sums(rank, ranks, count);
		if (round == ROUNDS / 2)
			malloc_trim(0);
	}
	printf("rank %d of %d has the right sums\n", rank, ranks);
	return MPI_Finalize();
}
