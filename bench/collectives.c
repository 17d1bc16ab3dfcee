/* MPI collectives with every result checked: collectives allreduce|all-to-all COUNT
 * Prints the microseconds that one takes. The allreduce sums one int, and the all-to-all moves
 * 64 KiB between each two ranks.
 */
#include <mpi.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { BLOCK = 64 * 1024 };

static int rank, ranks;
static unsigned char *outgoing, *incoming;

static void need(bool is_fine, const char *what)
{
	if (!is_fine) {
		fprintf(stderr, "rank %d: %s failed\n", rank, what);
		MPI_Abort(MPI_COMM_WORLD, 1);
	}
}

static void allreduce(int round)
{
	int mine = round + rank, sum;

	MPI_Allreduce(&mine, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
	need(sum == round * ranks + ranks * (ranks - 1) / 2, "checking the sum");
}

static unsigned char mark(int round, int from, int to)
{
	return round + from * ranks + to;
}

/* Only the ends of a block are marked and checked, so that the time is that of the transfer. */
static void all_to_all(int round)
{
	for (int to = 0; to < ranks; to++)
		outgoing[to * BLOCK] = outgoing[(to + 1) * BLOCK - 1] = mark(round, rank, to);
	MPI_Alltoall(outgoing, BLOCK, MPI_BYTE, incoming, BLOCK, MPI_BYTE, MPI_COMM_WORLD);
	for (int from = 0; from < ranks; from++)
		need(incoming[from * BLOCK] == mark(round, from, rank) &&
			     incoming[(from + 1) * BLOCK - 1] == mark(round, from, rank),
		     "checking a block");
}

int main(int argc, char **argv)
{
	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
	need(argc == 3 && atoi(argv[2]) > 0, "reading the arguments");
	void (*collective)(int) = strcmp(argv[1], "allreduce") ? all_to_all : allreduce;
	int count = atoi(argv[2]);

	outgoing = calloc(ranks, BLOCK);
	incoming = calloc(ranks, BLOCK);
	need(outgoing && incoming, "allocating");
	/* UCX connects two ranks when they first talk, which is not what we measure. */
	all_to_all(0);
	MPI_Barrier(MPI_COMM_WORLD);

	double start = MPI_Wtime();
	for (int round = 1; round <= count; round++)
		collective(round);
	if (rank == 0)
		printf("%.1f\n", (MPI_Wtime() - start) / count * 1e6);
	return MPI_Finalize();
}
