/* Known traffic in a process that then ends in each way. Whoever runs a case reads what it left. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "../support/stress.h"

enum ending { EXIT, QUICK, KILL, CRASH, EXEC, RAW_EXIT };

static int messages, bytes;

static void send_each_kind(enum ibv_qp_type type, enum api api)
{
	struct options options = default_options(type);
	options.api = api;
	options.use_srq = api == BUILDERS && type != IBV_QPT_RU;
	options.buffer_size = 200 * KIB;
	struct pair pair = pair_open(&options);
	const int lengths[] = { 100 * KIB, 5000, 8 };
	FOR_EACH(length, lengths) {
		FOR_EACH(opcode, DATA_OPCODES) {
			/* A long read on RC is several to its target. */
			bool is_cut = type == IBV_QPT_RC && *opcode == IBV_WR_RDMA_READ;
			int longest = type == IBV_QPT_UD ? 8 : is_cut ? 5000 : 100 * KIB;
			if (supports(type, *opcode) && *length <= longest) {
				transfer(pair, *opcode, *length);
				messages++, bytes += *length;
			}
		}
	}
	struct request unsignaled = request_new(pair.a, IBV_WR_SEND, 3);
	unsignaled.flags = 0;
	post_recv(pair.b);
	post(pair.a, &unsignaled);
	EXPECT_OK(pair.b->recv_cq);
	transfer(pair, IBV_WR_SEND, 1);
	messages += 2, bytes += 4;
}

static void send_and_end(__attribute__((unused)) int channel, int ending)
{
	FOR_EACH(type, ALL_TYPES) {
		FOR_EACH(api, APIS)
			send_each_kind(*type, *api);
	}
	struct pair pair = pair_of(IBV_QPT_RC);
	COMPLETE_NEW(pair.a, IBV_WR_ATOMIC_FETCH_AND_ADD, 8, IBV_WC_SUCCESS);
	post_recv_at(pair.a, 77, 0, 10);
	struct request refused = request_new(pair.a, IBV_WR_RDMA_WRITE, 8);
	refused.rkey ^= 0x100;
	COMPLETE(pair.a, &refused, IBV_WC_REM_ACCESS_ERR);
	EXPECT(pair.a->recv_cq, IBV_WC_WR_FLUSH_ERR);
	post_recv_at(pair_of(IBV_QPT_UC).a, 99, 0, 10);
	printf("%d %d %d\n", getpid(), messages + 1, bytes + 8);

	switch (ending) {
	case QUICK:
		_exit(EXIT_SUCCESS);
	case KILL:
		raise(SIGKILL);
		break;
	case CRASH:
		CHECK_OK(prctl(PR_SET_DUMPABLE, 0));
		raise(SIGSEGV);
		break;
	case EXEC:
		execlp("true", "true", NULL);
		break;
	case RAW_EXIT:
		syscall(SYS_exit_group, 0);
	}
	exit(ending == EXIT ? EXIT_SUCCESS : EXIT_FAILURE);
}

static void end_by(enum ending ending, int expected_status)
{
	struct child child = child_start(send_and_end, ending);
	int status;
	CHECK_EQ(waitpid(child.pid, &status, 0), child.pid);
	CHECK_EQ(status, expected_status);
}

TEST(by_exit)
{
	end_by(EXIT, 0);
}

TEST(without_handlers)
{
	end_by(QUICK, 0);
}

TEST(by_a_kill)
{
	end_by(KILL, SIGKILL);
}

TEST(by_a_crash)
{
	end_by(CRASH, SIGSEGV);
}

TEST(by_exec)
{
	end_by(EXEC, 0);
}

TEST(as_go_does)
{
	end_by(RAW_EXIT, 0);
}

static void send_and_die(__attribute__((unused)) int channel, int count)
{
	struct pair pair = pair_of(IBV_QPT_RC);
	while (count-- > 0)
		transfer(pair, IBV_WR_SEND, 8);
	raise(SIGKILL);
}

TEST(of_a_child_of_a_process_with_traffic)
{
	struct pair pair = pair_of(IBV_QPT_RC);
	transfer(pair, IBV_WR_SEND, 8);
	child_join_killed(child_start(send_and_die, 5));
	transfer(pair, IBV_WR_SEND, 8);
}
