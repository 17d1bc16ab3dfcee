/* A queue pair's trouble is its own: the healthy ones beside it take no notice. */
#include <arpa/inet.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "support/packet.h"
#include "support/stress.h"

enum { DEAD = 100, LENGTH = 40 * KIB };
/* The usual time-out, and what eight tries take with it. */
enum { TIMEOUT = 16, RETRIES_MS = 8 * 268 };

static struct endpoint *large_endpoint(void)
{
	struct options options = default_options(IBV_QPT_RC);
	options.buffer_size = MIB;
	return endpoint_open(&options);
}

/* Has one queue pair that stays, and `count` that it destroys when told. */
static void host_queue_pairs(int channel, int count)
{
	struct endpoint *healthy = connect_over(channel, large_endpoint()), *doomed[DEAD];
	for (int i = 0; i < count; i++)
		doomed[i] = connect_over(channel, endpoint_sibling(healthy));
	tell_done(channel);
	hear_done(channel);
	for (int i = 0; i < count; i++)
		CHECK_OK(ibv_destroy_qp(doomed[i]->qp));
	tell_done(channel);
	hear_done(channel);
}

/* Our ends of those. The DEAD share a send CQ, which the healthy one does not use. */
struct connections {
	struct endpoint *healthy, *dead[DEAD];
	struct ibv_cq *dead_cq;
};

static struct connections connect_all(struct child host, uint8_t timeout)
{
	struct connections all = { .healthy = connect_over(host.channel, large_endpoint()) };
	struct endpoint model = *all.healthy;
	model.send_cq = all.dead_cq = MUST(ibv_create_cq(model.context, DEAD, NULL, NULL, 0));
	model.buffer = buffer_new(model.pd, MIB, FULL_ACCESS);
	model.options.attr.timeout = timeout;
	FOR_EACH(dead, all.dead)
		*dead = connect_over(host.channel, endpoint_sibling(&model));
	hear_done(host.channel);
	round_trip(all.healthy, LENGTH, 0);
	return all;
}

static void destroy_peers(struct child host)
{
	tell_done(host.channel);
	hear_done(host.channel);
}

/* The healthy one does its work before any of the dead has failed. Gives the time of that work. */
static int64_t check_healthy_goes_first(const struct connections *all)
{
	FOR_EACH(dead, all->dead)
		post_new(*dead, IBV_WR_RDMA_WRITE, MIB);
	int64_t start = now_ms();
	for (int round = 1; round <= 5; round++)
		round_trip(all->healthy, LENGTH, round);
	CHECK_EQ(ibv_poll_cq(all->dead_cq, 1, &(struct ibv_wc){ 0 }), 0);
	return now_ms() - start;
}

static void check_dead_fail_together(const struct connections *all)
{
	int64_t start = now_ms(), first = 0;
	check_healthy_goes_first(all);
	for (int i = 0; i < DEAD; i++) {
		CHECK_EQ(next_completion_sleeping(all->dead_cq).status, IBV_WC_RETRY_EXC_ERR);
		int64_t elapsed = now_ms() - start;
		first = first ? first : elapsed;
		note("the first failed after %ld ms, and number %d after %ld ms", first, i,
		     elapsed);
		CHECK(first >= RETRIES_MS && elapsed < 2 * first);
	}
	round_trip(all->healthy, LENGTH, 0);
}

TEST(a_hundred_peers_are_destroyed)
{
	struct child host = child_start(host_queue_pairs, DEAD);
	struct connections all = connect_all(host, TIMEOUT);
	destroy_peers(host);
	check_dead_fail_together(&all);
}

/* No time-out will ever give back what these have taken of a shared window. */
TEST(a_hundred_peers_are_destroyed_and_awaited_for_ever)
{
	enum { ATTEMPTS = 5, MOST_MS = 5 * DEAD };
	int64_t elapsed = INT64_MAX;
	for (int attempt = 0; elapsed > MOST_MS && attempt < ATTEMPTS; attempt++) {
		struct child host = child_start(host_queue_pairs, DEAD);
		struct connections all = connect_all(host, 0);
		destroy_peers(host);
		elapsed = check_healthy_goes_first(&all);
		FOR_EACH(dead, all.dead)
			CHECK_OK(ibv_destroy_qp((*dead)->qp));
		child_kill(host);
	}
	note("the healthy one took %ld ms", elapsed);
	CHECK(elapsed <= MOST_MS);
}

TEST(the_process_of_a_hundred_peers_is_killed)
{
	struct child host = child_start(host_queue_pairs, DEAD);
	struct child survivor = child_start(host_queue_pairs, 0);
	struct connections all = connect_all(host, TIMEOUT);
	all.healthy = connect_over(survivor.channel, large_endpoint());
	hear_done(survivor.channel);
	child_kill(host);
	check_dead_fail_together(&all);
}

static const enum ibv_qp_type UNRELIABLE_TYPES[] = { IBV_QPT_UD, IBV_QPT_UC };

/* Gives the time of an RC round trip behind messages that find no receive. */
static int64_t round_trip_behind_unreceived(struct pair rc, enum ibv_qp_type type)
{
	enum { RECEIVES = 32, MESSAGES = 48 };
	struct pair neglected = pair_of(type);
	for (int i = 0; i < RECEIVES; i++)
		post_recv(neglected.b);
	int64_t start = now_ms();
	for (int i = 0; i < MESSAGES; i++)
		post_new(neglected.a, IBV_WR_SEND, 8);
	round_trip(rc.a, 8, start);
	int64_t elapsed = now_ms() - start;

	for (int i = 0; i < RECEIVES; i++)
		EXPECT_OK(neglected.b->recv_cq);
	pair_close(neglected);
	return elapsed;
}

TEST(an_unreliable_queue_pair_has_unpolled_completions_and_no_receive)
{
	/* The device may wait 100 ms for such a program, but only with that queue pair. */
	enum { ATTEMPTS = 10, MOST_MS = 50 };
	struct pair rc = pair_of(IBV_QPT_RC);
	FOR_EACH(type, UNRELIABLE_TYPES) {
		int64_t elapsed = INT64_MAX;
		for (int attempt = 0; elapsed > MOST_MS && attempt < ATTEMPTS; attempt++)
			elapsed = round_trip_behind_unreceived(rc, *type);
		note("beside %s it took %ld ms", type_name(*type), elapsed);
		CHECK(elapsed <= MOST_MS);
	}
}

/* Gives the time of some messages behind those of `count` UC queue pairs whose peers are gone. */
static int64_t transfers_behind_unanswered(enum ibv_qp_type type, int count)
{
	enum { ROUNDS = 20 };
	struct options options = default_options(IBV_QPT_UC);
	options.buffer_size = MIB;
	struct pair healthy = pair_of(type), model = pair_open(&options);
	struct endpoint *dead[DEAD];
	for (int i = 0; i < count; i++) {
		struct pair pair = pair_connect(endpoint_sibling(model.a), endpoint_sibling(model.b));
		CHECK_OK(ibv_destroy_qp(pair.b->qp));
		dead[i] = pair.a;
	}
	for (int i = 0; i < count; i++) {
		struct request request = request_new(dead[i], IBV_WR_RDMA_WRITE, MIB / 2);
		request.flags = 0;
		post(dead[i], &request);
	}
	int64_t start = now_ms();
	for (int round = 0; round < ROUNDS; round++)
		transfer(healthy, IBV_WR_SEND, KIB);
	int64_t elapsed = now_ms() - start;

	for (int i = 0; i < count; i++)
		CHECK_OK(ibv_destroy_qp(dead[i]->qp));
	pair_close(model);
	pair_close(healthy);
	return elapsed;
}

TEST(the_peers_of_unreliable_queue_pairs_are_destroyed)
{
	/* A process that answers nothing for 250 ms is taken to be stopped. */
	enum { ATTEMPTS = 10, MOST_MS = 200 };
	static const int COUNTS[] = { 1, 5, 6, DEAD };
	FOR_EACH(type, UNRELIABLE_TYPES) {
		FOR_EACH(count, COUNTS) {
			int64_t elapsed = INT64_MAX;
			for (int attempt = 0; elapsed > MOST_MS && attempt < ATTEMPTS; attempt++)
				elapsed = transfers_behind_unanswered(*type, *count);
			note("%s took %ld ms beside %d", type_name(*type), elapsed, *count);
			CHECK(elapsed <= MOST_MS);
		}
	}
}

enum { STREAM = 2000, MESSAGE = 1000, CELL = KIB + GRH_SIZE, CELLS = 48 };

static void send_stream(int channel, int type)
{
	struct endpoint *from = connect_over(channel, ranked_endpoint(type, 1));
	hear_done(channel);
	for (uint32_t index = 0; index < STREAM; index++) {
		fill_pattern(from->buffer.data, MESSAGE, index);
		memcpy(from->buffer.data, &index, sizeof(index));
		COMPLETE_NEW(from, IBV_WR_SEND, MESSAGE, IBV_WC_SUCCESS);
	}
	tell_done(channel);
	hear_done(channel);
}

/* Takes the stream with pauses, each long enough to use up its receives. Counts up to a gap. */
static uint32_t receive_stream(enum ibv_qp_type type)
{
	enum { PAUSE_EVERY = 200, PAUSE_MS = 5, SILENCE_MS = 1000 };
	struct child sender = child_start(send_stream, type);
	struct endpoint *to = connect_over(sender.channel, ranked_endpoint(type, 0));
	for (int cell = 0; cell < CELLS; cell++)
		post_recv_at(to, cell, cell * CELL, CELL);
	tell_done(sender.channel);

	uint32_t count = 0;
	uint8_t expected[MESSAGE];
	for (int64_t latest = now_ms(); count < STREAM;) {
		struct ibv_wc wc;
		if (ibv_poll_cq(to->recv_cq, 1, &wc) == 0) {
			CHECK(now_ms() - latest < PATIENCE_MS);
			if (now_ms() - latest > SILENCE_MS && is_readable(sender.channel, 0))
				break;
			continue;
		}
		CHECK_EQ(wc.status, IBV_WC_SUCCESS);
		const uint8_t *payload = to->buffer.data + wc.wr_id * CELL + payload_offset(to);
		if (memcmp(payload, &count, sizeof(count)))
			break;
		fill_pattern(expected, MESSAGE, count);
		memcpy(expected, &count, sizeof(count));
		CHECK_OK(memcmp(payload, expected, MESSAGE));
		post_recv_at(to, wc.wr_id, wc.wr_id * CELL, CELL);
		if (++count % PAUSE_EVERY == 0)
			sleep_ms(PAUSE_MS);
		latest = now_ms();
	}
	child_kill(sender);
	endpoint_close(to);
	return count;
}

TEST(an_unreliable_stream_to_a_program_that_is_behind_loses_nothing)
{
	/* A busy machine can stretch a pause until the program no longer counts as behind. */
	enum { ATTEMPTS = 3 };
	FOR_EACH(type, UNRELIABLE_TYPES) {
		note("%s", type_name(*type));
		uint32_t received = 0;
		for (int attempt = 0; received < STREAM && attempt < ATTEMPTS; attempt++)
			received = receive_stream(*type);
		CHECK_EQ(received, STREAM);
	}
	/* The senders were killed, and left no counters. */
	transfer(pair_of(IBV_QPT_UD), IBV_WR_SEND, 8);
}

enum { READ_REQUEST = 0x0c, READ_RESPONSE_FIRST = 0x0d, READ_RESPONSE_MIDDLE = 0x0e };
enum { RETH = 16, AETH = 4, FOREIGN_HOST = 9, SMALLEST_MTU = 256 };

/* The RoCE port of a peer that is not Ferrule. It holds fewer than 200 packets. */
static int foreign_socket(in_addr_t address)
{
	int fd = socket(AF_INET, SOCK_DGRAM, 0);
	struct sockaddr_in port = { AF_INET, htons(ROCE_PORT), { address }, { 0 } };
	CHECK_OK(setsockopt(fd, SOL_SOCKET, SO_RCVBUF, &(int){ 16 * KIB }, sizeof(int)));
	CHECK_OK(bind(fd, (struct sockaddr *)&port, sizeof(port)));
	return fd;
}

static void request_read(in_addr_t from, const struct endpoint *to, const struct ibv_mr *mr)
{
	struct packet packet = packet_to(ROCE_PORT);
	packet.ip.saddr = from;
	uint64_t address = (uintptr_t)mr->addr;
	const uint32_t words[] = { READ_REQUEST << 24 | 0xffff,
				   to->qp->qp_num,
				   to->options.attr.rq_psn,
				   address >> 32,
				   address,
				   mr->rkey,
				   mr->length };
	FOR_EACH(word, words)
		put32(packet.bytes + 4 * (word - words), *word);
	packet.length = BTH + RETH;
	inject(sealed(packet));
}

/* Gives the payload, which stays until the next call. */
static const uint8_t *expect_response(int fd, uint8_t opcode)
{
	static uint8_t bytes[BTH + AETH + SMALLEST_MTU + TRAILER];
	size_t headers = opcode == READ_RESPONSE_FIRST ? BTH + AETH : BTH;
	CHECK(is_readable(fd, PATIENCE_MS));
	CHECK_EQ(recv(fd, bytes, sizeof(bytes), MSG_TRUNC), headers + SMALLEST_MTU + TRAILER);
	CHECK_EQ(bytes[0], opcode);
	return bytes + headers;
}

/* Ferrule asks for a long read in pieces, but a NIC need not. The answer is four million packets.
 */
TEST(a_foreign_peer_reads_a_gibibyte)
{
	enum { GIB = 1024 * MIB, MORE_THAN_THE_SOCKET_HOLDS = 2000, MOST_GROWTH_KIB = 32 * KIB };
	struct pair bystanders = pair_for_exchange(IBV_QPT_RC);
	exchange(bystanders, 0);
	struct options options = default_options(IBV_QPT_RC);
	options.attr.path_mtu = IBV_MTU_256;
	struct endpoint *target = endpoint_open(&options);
	union ibv_gid gid = { .raw = { [10] = 0xff, 0xff, 127, 0, 0, FOREIGN_HOST } };
	endpoint_connect(target, (struct address){ .gid = gid, .qpn = 0x123 });

	/* Pages that are only read take no memory. */
	uint8_t *data = mmap(NULL, GIB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	CHECK(data != MAP_FAILED);
	fill_pattern(data, SMALLEST_MTU, 1);
	struct ibv_mr *mr = MUST(ibv_reg_mr(target->pd, data, GIB, IBV_ACCESS_REMOTE_READ));
	in_addr_t foreign = htonl(INADDR_LOOPBACK - 1 + FOREIGN_HOST);
	int fd = foreign_socket(foreign);
	int64_t peak = own_status("VmHWM:");

	request_read(foreign, target, mr);
	CHECK_PATTERN(expect_response(fd, READ_RESPONSE_FIRST), SMALLEST_MTU, 1);
	exchange(bystanders, 1);
	note("the read must still be going on when the bystanders are done");
	for (int i = 0; i < MORE_THAN_THE_SOCKET_HOLDS; i++)
		expect_response(fd, READ_RESPONSE_MIDDLE);
	note("the peak of resident memory grew by %ld KiB", own_status("VmHWM:") - peak);
	CHECK(own_status("VmHWM:") - peak < MOST_GROWTH_KIB);
	CHECK_OK(ibv_destroy_qp(target->qp));
	CHECK_OK(ibv_dereg_mr(mr));
}
