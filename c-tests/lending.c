/* Long messages between processes on one device, where the borrower pulls them from the lender's
 * memory. Only the bytes that were there while the request stood may count. */
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "support/outside.h"
#include "support/stress.h"

enum { LENGTH = MIB, MESSAGE = 1, SECRET = 0xdd };
enum { LENDER, BORROWER };

/* How a program takes its memory back. */
enum recall { DEREGISTER, DESTROY_QP, FAIL_QP, REMAP, DIE, RECALLS };

/* Set before the children start. */
static struct {
	enum ibv_qp_type type;
	enum recall recall;
	int delay_us;
	int channels[2];
} plan;

static struct child children[2];

static void start(void (*lender)(int, int), void (*borrower)(int, int))
{
	note("%s, recall %d after %d us", type_name(plan.type), plan.recall, plan.delay_us);
	CHECK_OK(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, plan.channels));
	children[LENDER] = child_start(lender, LENDER);
	children[BORROWER] = child_start(borrower, BORROWER);
	CHECK_OK(close(plan.channels[0]) || close(plan.channels[1]));
}

static void join(void)
{
	child_join(children[BORROWER]);
	if (plan.recall == DIE)
		return child_join_killed(children[LENDER]);
	tell_done(children[LENDER].channel);
	child_join(children[LENDER]);
}

static void meet(int rank)
{
	tell_done(plan.channels[rank]);
	hear_done(plan.channels[rank]);
}

/* By the end each knows what the other can take, and the borrower has a receive. */
static struct endpoint *connect_as(int rank)
{
	struct options options = ranked_options(plan.type, rank);
	options.buffer_size = LENGTH;
	struct endpoint *self = connect_over(plan.channels[rank], endpoint_open(&options));
	meet(rank);
	COMPLETE_NEW(self, IBV_WR_RDMA_READ, 8, IBV_WC_SUCCESS);
	if (rank == LENDER)
		fill_pattern(self->buffer.data, LENGTH, MESSAGE);
	post_recv(self);
	meet(rank);
	return self;
}

static void spin(int us)
{
	for (int64_t start = now_us(); now_us() - start < us;)
		continue;
}

/* The pages then hold something else. */
static void take_back(struct endpoint *self)
{
	uint8_t *data = self->buffer.data;
	if (plan.recall == DEREGISTER)
		CHECK_OK(ibv_dereg_mr(self->buffer.mr));
	if (plan.recall == DESTROY_QP)
		CHECK_OK(ibv_destroy_qp(self->qp));
	if (plan.recall == FAIL_QP)
		CHECK_OK(set_state(self->qp, IBV_QPS_ERR));
	if (plan.recall == REMAP)
		CHECK(mmap(data, LENGTH, PROT_READ | PROT_WRITE,
			   MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == data);
	if (plan.recall == DIE)
		raise(SIGKILL);
	/* The end first, to meet a copy that is under way. */
	for (size_t end = LENGTH; end > 0; end -= 64 * KIB)
		memset(data + end - 64 * KIB, SECRET, 64 * KIB);
}

/* The message may have come or not. */
static void check_completions(struct endpoint *self)
{
	struct ibv_wc wc;
	if ((ibv_poll_cq(self->recv_cq, 1, &wc) || ibv_poll_cq(self->send_cq, 1, &wc)) &&
	    wc.status == IBV_WC_SUCCESS)
		CHECK_PATTERN(self->buffer.data, LENGTH, MESSAGE);
}

static void let_go(int rank)
{
	tell_done(children[rank].channel);
}

static void await(int rank)
{
	hear_done(children[rank].channel);
}

static void pause_for_parent(int channel)
{
	tell_done(channel);
	hear_done(channel);
}

static void check_after_the_stop(int channel, struct endpoint *self)
{
	pause_for_parent(channel);
	sleep_ms(QUIET_MS);
	check_completions(self);
	CHECK(!memchr(self->buffer.data, SECRET, LENGTH));
	/* Nothing is left to wait for. */
	endpoint_close(self);
}

static void send_and_take_back(int channel, int rank)
{
	struct endpoint *self = connect_as(rank);
	hear_done(channel);
	post_new(self, IBV_WR_SEND, LENGTH);
	spin(plan.delay_us);
	take_back(self);
	pause_for_parent(channel);
}

static void receive_late(int channel, int rank)
{
	check_after_the_stop(channel, connect_as(rank));
}

/* Returns once the lender has taken its memory back. */
static void await_recall(void)
{
	CHECK(is_readable(children[LENDER].channel, PATIENCE_MS));
	if (plan.recall != DIE)
		await(LENDER);
}

TEST(a_stopped_receiver_never_sees_what_replaced_the_message)
{
	for (int variant = 0; variant < 2 * RECALLS; variant++) {
		plan.type = RELIABLE_TYPES[variant % 2];
		plan.recall = variant / 2;
		start(send_and_take_back, receive_late);
		await(BORROWER);
		child_stop(children[BORROWER]);
		let_go(LENDER);
		await_recall();
		child_continue(children[BORROWER]);
		let_go(BORROWER);
		join();
	}
}

static void send_and_unmap_other_pages(int channel, int rank)
{
	struct endpoint *self = connect_as(rank);
	self->buffer.mr = MUST(ibv_reg_mr(self->pd, NULL, SIZE_MAX, IBV_ACCESS_ON_DEMAND));
	hear_done(channel);
	post_new(self, IBV_WR_SEND, LENGTH);
	CHECK_OK(munmap(memory_new(LENGTH), LENGTH));
	pause_for_parent(channel);
}

static void pull_late(int channel, int rank)
{
	struct endpoint *self = connect_as(rank);
	pause_for_parent(channel);
	EXPECT_OK(self->recv_cq);
	CHECK_PATTERN(self->buffer.data, LENGTH, MESSAGE);
	CHECK_EQ(counter(getpid(), "pulled_bytes"), LENGTH);
}

TEST(an_implicit_region_keeps_its_loans_when_other_pages_go)
{
	plan.type = IBV_QPT_RC;
	start(send_and_unmap_other_pages, pull_late);
	await(BORROWER);
	child_stop(children[BORROWER]);
	let_go(LENDER);
	await(LENDER);
	child_continue(children[BORROWER]);
	let_go(BORROWER);
	join();
}

static void serve_and_take_back(int channel, int rank)
{
	struct endpoint *self = connect_as(rank);
	pause_for_parent(channel);
	take_back(self);
	pause_for_parent(channel);
}

static void read_late(int channel, int rank)
{
	struct endpoint *self = connect_as(rank);
	hear_done(channel);
	post_new(self, IBV_WR_RDMA_READ, LENGTH);
	check_after_the_stop(channel, self);
}

TEST(a_stopped_reader_never_sees_what_replaced_the_data)
{
	for (int variant = 0; variant < 2 * RECALLS; variant++) {
		plan.type = RELIABLE_TYPES[variant % 2];
		plan.recall = variant / 2;
		start(serve_and_take_back, read_late);
		await(LENDER);
		child_stop(children[LENDER]);
		let_go(BORROWER);
		await(BORROWER);
		child_stop(children[BORROWER]);
		child_continue(children[LENDER]);
		sleep_ms(QUIET_MS);
		let_go(LENDER);
		await_recall();
		child_continue(children[BORROWER]);
		let_go(BORROWER);
		join();
	}
}

static void receive_at_once(int channel, int rank)
{
	struct endpoint *self = connect_as(rank);
	tell_done(channel);
	while (!is_readable(channel, 0))
		check_completions(self);
	check_completions(self);
}

/* Before, during or after the copy. */
TEST(a_message_that_is_taken_back_meanwhile_is_whole_or_absent)
{
	unsigned int random = choose_seed();
	for (int round = 0; round < 60; round++) {
		plan.type = RELIABLE_TYPES[round % 2];
		plan.recall = round / 2 % RECALLS;
		plan.delay_us = rand_r(&random) % 300;
		start(send_and_take_back, receive_at_once);
		await(BORROWER);
		let_go(LENDER);
		await_recall();
		let_go(BORROWER);
		join();
	}
}

/* With several on their way, the borrower's copy thread takes part. */
static void keep_writing(int channel, int rank)
{
	struct endpoint *self = connect_as(rank);
	for (int ahead = 0; ahead < 3; ahead++)
		post_new(self, IBV_WR_RDMA_WRITE, LENGTH);
	while (!is_readable(channel, 0)) {
		post_new(self, IBV_WR_RDMA_WRITE, LENGTH);
		while (!ibv_poll_cq(self->send_cq, 1, &(struct ibv_wc){ 0 }) &&
		       !is_readable(channel, 0))
			continue;
	}
}

static void take_back_under_writes(int channel, int rank)
{
	(void)channel;
	struct endpoint *self = connect_as(rank);
	for (int writes = 0; writes < 8; writes++) {
		await_write(self->buffer.data + LENGTH - 1);
		fill_blank(self->buffer.data + LENGTH - 1, 1);
	}
	spin(plan.delay_us);
	take_back(self);
	sleep_ms(2);
	for (size_t i = 0; i < LENGTH; i++)
		CHECK_EQ(self->buffer.data[i], SECRET);
}

TEST(nothing_is_written_to_memory_that_was_taken_back)
{
	unsigned int random = choose_seed();
	for (int round = 0; round < 4 * 2 * DIE; round++) {
		plan.type = RELIABLE_TYPES[round % 2];
		plan.recall = round / 2 % DIE;
		plan.delay_us = rand_r(&random) % 300;
		start(keep_writing, take_back_under_writes);
		join();
	}
}

enum { ROUNDS = 50 };

static void write_rounds(int channel, int rank)
{
	struct endpoint *self = connect_as(rank);
	for (int round = 0; round < ROUNDS; round++) {
		memset(self->buffer.data, round, LENGTH);
		COMPLETE_NEW(self, IBV_WR_RDMA_WRITE, LENGTH - round, IBV_WC_SUCCESS);
		hear_done(plan.channels[rank]);
	}
	hear_done(channel);
}

static void watch_last_bytes(int channel, int rank)
{
	(void)channel;
	const volatile uint8_t *data = connect_as(rank)->buffer.data;
	for (int round = 0; round < ROUNDS; round++) {
		while (data[LENGTH - round - 1] != round)
			continue;
		atomic_thread_fence(memory_order_acquire);
		for (int at = LENGTH - round - 1; at >= 0; at -= 7)
			CHECK_EQ(data[at], round);
		tell_done(plan.channels[rank]);
	}
}

TEST(the_last_byte_lands_last)
{
	plan.type = IBV_QPT_RC;
	start(write_rounds, watch_last_bytes);
	join();
}

/* As Docker's profile does on older kernels. It applies to the progress thread too. */
static void forbid_reading_processes(void)
{
	struct sock_filter code[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_readv, 0, 1),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
	};
	CHECK_OK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
	CHECK_OK(syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC,
			 &(struct sock_fprog){ COUNT(code), code }));
}

static void forbid_being_read(void)
{
	CHECK_OK(prctl(PR_SET_DUMPABLE, 0));
}

static void (*forbid_first)(void), (*forbid_later)(void);

static void transfer_all_the_same(int channel, int rank)
{
	record_messages();
	if (forbid_first)
		forbid_first();
	struct endpoint *self = connect_as(rank);
	if (forbid_later)
		forbid_later();
	meet(rank);
	for (int round = 0; round < 3 && rank == LENDER; round++)
		round_trip(self, LENGTH, round);
	if (rank == LENDER)
		COMPLETE_NEW(self, IBV_WR_SEND, LENGTH, IBV_WC_SUCCESS);
	else
		CHECK_EQ(EXPECT_OK(self->recv_cq).byte_len, LENGTH);
	CHECK_PATTERN(self->buffer.data, LENGTH, 2);
	EXPECT_NO_MESSAGE();
	if (rank == LENDER)
		hear_done(channel);
}

TEST(where_pulling_is_refused_the_ring_serves_without_a_word)
{
	for (int variant = 0; variant < 8; variant++) {
		void (*forbid)(void) = variant & 2 ? forbid_being_read : forbid_reading_processes;
		plan.type = RELIABLE_TYPES[variant % 2];
		forbid_first = variant & 4 ? NULL : forbid;
		forbid_later = variant & 4 ? forbid : NULL;
		start(transfer_all_the_same, transfer_all_the_same);
		join();
	}
}
