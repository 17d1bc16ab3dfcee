/* What a write takes when its target has stopped polling.
 *
 *   ferrule run --netdev lo -- watcher THINK_MICROSECONDS
 *
 * Two processes answer each other's writes. Each polls for its own completion, watches its memory
 * for the answer, and thinks before it writes again. Prints the median time of a write, which is
 * half a round without the thinking, in microseconds.
 */
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common.h"

enum { ROUNDS = 2000, TIME_LIMIT_SECONDS = 50 };

struct address {
	uint64_t word;
	uint32_t qpn, rkey;
};

static struct {
	uint64_t incoming, outgoing;
} words;

static struct address swap(int channel, struct address mine)
{
	struct address theirs;

	need(write(channel, &mine, sizeof(mine)) == sizeof(mine) &&
		     read(channel, &theirs, sizeof(theirs)) == sizeof(theirs),
	     "talking to the peer");
	return theirs;
}

static void watch_for(uint64_t value)
{
	while (__atomic_load_n(&words.incoming, __ATOMIC_ACQUIRE) != value)
		continue;
}

/* Returns the median, in seconds. */
static double take_turns(int channel, bool is_first, double think)
{
	static double times[ROUNDS];
	struct ibv_ah_attr path;
	struct ibv_context *context = open_first_device(&path);
	struct ibv_pd *pd = ibv_alloc_pd(context);
	struct ibv_cq *cq = ibv_create_cq(context, 1, NULL, NULL, 0);

	need(pd && cq, "allocating");

	struct ibv_mr *mr = ibv_reg_mr(pd, &words, sizeof(words),
				       IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);

	need(mr, "ibv_reg_mr");

	struct ibv_qp *qp = create_rc(pd, cq);
	struct address mine = { (uintptr_t)&words.incoming, qp->qp_num, mr->rkey };
	struct address theirs = swap(channel, mine);
	struct ibv_send_wr request = {
		.opcode = IBV_WR_RDMA_WRITE,
		.sg_list = &(struct ibv_sge){ (uintptr_t)&words.outgoing, sizeof(uint64_t),
					      mr->lkey },
		.num_sge = 1,
		.wr.rdma = { theirs.word, theirs.rkey },
	};

	connect_rc(qp, path, theirs.qpn);
	/* Further swaps keep the two in step. */
	swap(channel, mine);
	for (int round = 1; round <= ROUNDS; round++) {
		double start = seconds();

		if (!is_first)
			watch_for(round);
		for (double end = seconds() + think; seconds() < end;)
			continue;
		words.outgoing = round;
		complete(qp, &request);
		if (is_first)
			watch_for(round);
		times[round - 1] = (seconds() - start) / 2 - think;
	}
	swap(channel, mine);
	qsort(times, ROUNDS, sizeof(*times), by_value);
	return times[ROUNDS / 2];
}

int main(int argc, char **argv)
{
	int ends[2], status;

	need(argc == 2, "reading THINK_MICROSECONDS");
	need(!socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends), "socketpair");

	pid_t peer = fork();

	need(peer >= 0, "fork");
	/* Neither may watch for ever if the other fails. */
	alarm(TIME_LIMIT_SECONDS);

	double median = take_turns(ends[peer == 0], peer != 0, atof(argv[1]) * 1e-6);

	if (peer == 0)
		return 0;
	need(wait(&status) == peer && status == 0, "the peer");
	printf("%.2f\n", median * 1e6);
	return 0;
}
