/* Threads that share objects, and objects that go away under traffic. */
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "support/stress.h"

enum { THREADS = 8, MESSAGES = 100, CELL = 2 * KIB, ROUNDS = 50, BURST = 8, LENGTH = 48 * KIB };

/* Two connections between the same two completion queues. Each thread has one message under way,
 * and handles whichever completions it happens to get. */
static struct {
	struct pair pairs[2];
	atomic_int sent[THREADS], received[THREADS];
} shared;

static size_t length_of(int thread, int message)
{
	return (1 + message % (CELL / THREADS - 1)) * THREADS + thread;
}

static void post_shared_receive(int cell)
{
	post_recv_at(shared.pairs[cell % 2].b, cell, cell * CELL, CELL);
}

static void handle_completions(void)
{
	struct pair pair = shared.pairs[0];
	struct ibv_wc wc;
	if (ibv_poll_cq(pair.a->send_cq, 1, &wc)) {
		CHECK_OK(wc.status);
		CHECK_EQ(shared.sent[wc.wr_id % THREADS]++, wc.wr_id / THREADS);
	}
	if (ibv_poll_cq(pair.b->recv_cq, 1, &wc)) {
		CHECK_OK(wc.status);
		int thread = wc.byte_len % THREADS, message = shared.received[thread];
		CHECK_EQ(wc.byte_len, length_of(thread, message));
		CHECK_PATTERN(pair.b->buffer.data + wc.wr_id * CELL, wc.byte_len,
			      message * THREADS + thread);
		post_shared_receive(wc.wr_id);
		shared.received[thread]++;
	}
}

static void *send_messages(void *argument)
{
	int thread = (intptr_t)argument;
	for (int message = 0; message < MESSAGES; message++) {
		struct endpoint *from = shared.pairs[(thread + message) % 2].a;
		struct request request = request_new(from, IBV_WR_SEND, length_of(thread, message));
		request.wr_id = message * THREADS + thread;
		request.sge[0].addr += thread * CELL;
		fill_pattern(from->buffer.data + thread * CELL, request.sge[0].length,
			     request.wr_id);
		post(from, &request);
		for (int64_t start = now_ms();
		     shared.sent[thread] == message || shared.received[thread] == message;) {
			handle_completions();
			CHECK(now_ms() - start < PATIENCE_MS);
			sched_yield();
		}
	}
	return NULL;
}

TEST(eight_threads_share_queue_pairs_and_completion_queues)
{
	FOR_EACH(type, RELIABLE_TYPES) {
		FOR_EACH(api, APIS) {
			struct options options = default_options(*type);
			options.api = *api;
			memset(&shared, 0, sizeof(shared));
			shared.pairs[0] = pair_open(&options);
			shared.pairs[1] = pair_sibling(shared.pairs[0]);
			for (int cell = 0; cell < 2 * THREADS; cell++)
				post_shared_receive(cell);

			pthread_t threads[THREADS];
			for (intptr_t i = 0; i < THREADS; i++)
				CHECK_OK(pthread_create(&threads[i], NULL, send_messages,
							(void *)i));
			FOR_EACH(thread, threads)
				CHECK_OK(pthread_join(*thread, NULL));
			EXPECT_NOTHING(shared.pairs[0].a->send_cq);
			EXPECT_NOTHING(shared.pairs[0].b->recv_cq);
		}
	}
}

/* Each request ends, and none of RC's succeeds after one has failed. Returns how many failed. */
static int drain(struct endpoint *from, enum ibv_wc_status expected_error)
{
	int failures = 0;
	for (int i = 0; i < BURST; i++) {
		enum ibv_wc_status status = next_completion(from->send_cq).status;
		if (failures && from->options.type == IBV_QPT_RC)
			CHECK_EQ(status, IBV_WC_WR_FLUSH_ERR);
		else if (status != IBV_WC_SUCCESS)
			CHECK_EQ(status, expected_error);
		failures += status != IBV_WC_SUCCESS;
	}
	return failures;
}

static void destroy_siblings(struct pair pair)
{
	struct endpoint *both[] = { pair.a, pair.b };
	FOR_EACH(endpoint, both) {
		CHECK_OK(ibv_destroy_qp((*endpoint)->qp));
		free(*endpoint);
	}
}

/* The progress thread does the copying meanwhile. It would fault if it came back to the memory. */
static void deregister_under_traffic(bool is_remote)
{
	unsigned int random = choose_seed();
	FOR_EACH(type, RELIABLE_TYPES) {
		struct pair first = pair_of(*type);
		int failures = 0;
		/* Under valgrind on a busy machine, one RU round can take seconds. */
		int64_t end = now_ms() + PATIENCE_MS / 2;
		for (int round = 0; (round < ROUNDS && now_ms() < end) || !failures; round++) {
			struct pair pair = pair_sibling(first);
			struct endpoint *owner = is_remote ? pair.b : pair.a;
			struct buffer doomed = buffer_new(owner->pd, 16 * LENGTH, FULL_ACCESS);
			struct buffer other = buffer_new((is_remote ? pair.a : pair.b)->pd,
							 doomed.length, FULL_ACCESS);
			struct request request =
				request_to(pair.a, round % 2 ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE,
					   8, is_remote ? doomed.mr : other.mr);
			request.sge[0] = buffer_sge(is_remote ? &other : &doomed, 0, doomed.length);
			for (int i = 0; i < BURST; i++)
				post(pair.a, &request);
			usleep(rand_r(&random) % 500);
			CHECK_OK(ibv_dereg_mr(doomed.mr));
			CHECK_OK(mprotect(doomed.data, doomed.length, PROT_NONE));

			failures += drain(pair.a,
					  is_remote ? IBV_WC_REM_ACCESS_ERR : IBV_WC_LOC_PROT_ERR);
			destroy_siblings(pair);
			CHECK_OK(ibv_dereg_mr(other.mr));
			CHECK_OK(munmap(other.data, other.length));
			CHECK_OK(munmap(doomed.data, doomed.length));
		}
		transfer(first, IBV_WR_SEND, LENGTH);
	}
}

TEST(the_target_deregisters)
{
	deregister_under_traffic(true);
}

TEST(the_initiator_deregisters)
{
	deregister_under_traffic(false);
}

TEST(queue_pairs_are_destroyed_in_mid_message)
{
	unsigned int random = choose_seed();
	FOR_EACH(type, ALL_TYPES) {
		struct pair first = pair_of(*type);
		struct pair bystander = pair_for_exchange(IBV_QPT_RC);
		struct repeater *traffic = repeat(exchange_step, &bystander);
		for (int round = 0; round < ROUNDS; round++) {
			struct pair pair = pair_sibling(first);
			for (int i = 0; i < BURST; i++) {
				enum ibv_wr_opcode opcode = DATA_OPCODES[i % COUNT(DATA_OPCODES)];
				post_recv(pair.b);
				post_new(pair.a, supports(*type, opcode) ? opcode : IBV_WR_SEND,
					 *type == IBV_QPT_UD ? KIB : LENGTH);
			}
			usleep(rand_r(&random) % 200);
			destroy_siblings(round % 2 ? pair : (struct pair){ pair.b, pair.a });

			/* Nothing of theirs may follow: neither a byte nor a completion. */
			fill_blank(first.a->buffer.data, LENGTH);
			fill_blank(first.b->buffer.data, LENGTH);
			usleep(100);
			CHECK_BLANK(first.a->buffer.data, LENGTH);
			CHECK_BLANK(first.b->buffer.data, LENGTH);
			CHECK_EQ(ibv_poll_cq(first.a->send_cq, 1, &(struct ibv_wc){ 0 }), 0);
			CHECK_EQ(ibv_poll_cq(first.b->recv_cq, 1, &(struct ibv_wc){ 0 }), 0);
		}
		stop_repeating(traffic);
		transfer(first, IBV_WR_SEND, KIB);
	}
}

static void register_step(void *argument)
{
	struct endpoint *owner = argument;
	CHECK_OK(ibv_dereg_mr(MUST(ibv_reg_mr(owner->pd, owner->buffer.data, 8, FULL_ACCESS))));
}

static void write_step(void *endpoint)
{
	COMPLETE_NEW((struct endpoint *)endpoint, IBV_WR_RDMA_WRITE, LENGTH, IBV_WC_SUCCESS);
}

/* An RC sender and the server of an RU read meet at one domain's keys and on one link, while a
 * third thread keeps asking for those keys alone. */
TEST(registration_beside_rc_and_ru_traffic_in_one_domain)
{
	struct pair ru = pair_of(IBV_QPT_RU);
	struct endpoint model = *ru.b;
	model.options.type = IBV_QPT_RC;
	struct endpoint *sender = endpoint_sibling(&model);
	pair_connect(sender, ranked_endpoint(IBV_QPT_RC, 0));

	struct repeater *writer = repeat(write_step, sender);
	struct repeater *registrar = repeat(register_step, ru.b);
	fill_pattern(ru.b->buffer.data, LENGTH, 1);
	for (int round = 0; round < 300; round++)
		COMPLETE_NEW(ru.a, IBV_WR_RDMA_READ, LENGTH, IBV_WC_SUCCESS);
	CHECK_PATTERN(ru.a->buffer.data, LENGTH, 1);
	stop_repeating(writer);
	stop_repeating(registrar);
}
