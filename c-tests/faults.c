/* Packet faults and failed calls. Whoever runs `reliable_services_mend_it` chooses the faults. */
#include <unistd.h>

#include "support/child.h"
#include "support/outside.h"
#include "support/work.h"

enum { DATAGRAMS = 200 };

TEST(reliable_services_mend_it)
{
	const enum ibv_qp_type types[] = { IBV_QPT_RC, IBV_QPT_RU };
	FOR_EACH(type, types) {
		struct pair pair = pair_of(*type);
		for (size_t length = 1; length < 30000; length = 3 * length + 1)
			FOR_EACH(opcode, DATA_OPCODES) {
				note("%s %s of %zu", type_name(*type), opcode_name(*opcode), length);
				transfer(pair, *opcode, length);
			}
		EXPECT_NOTHING(pair.b->recv_cq);
		pair_close(pair);
	}
}

/* Nothing mends datagrams, so they show each fault as it is. Each has its number as its length. */
static struct pair send_datagrams(int count)
{
	struct options options = default_options(IBV_QPT_UD);
	options.cap.max_recv_wr = 2 * count;
	struct pair pair = pair_open(&options);
	for (int i = 0; i < 2 * count; i++)
		post_recv(pair.b);
	for (int i = 0; i < count; i++)
		COMPLETE_NEW(pair.a, IBV_WR_SEND, i, IBV_WC_SUCCESS);
	return pair;
}

static int next_datagram(struct pair pair)
{
	return EXPECT_OK(pair.b->recv_cq).byte_len - GRH_SIZE;
}

TEST(every_datagram_is_dropped)
{
	use_setting("DROP", "100%");
	EXPECT_NOTHING(send_datagrams(DATAGRAMS).b->recv_cq);
}

TEST(every_datagram_is_corrupted)
{
	use_setting("CORRUPT", "1");
	struct pair pair = send_datagrams(20);
	EXPECT_NOTHING(pair.b->recv_cq);
	CHECK_BLANK(pair.b->buffer.data, pair.b->buffer.length);
}

TEST(every_datagram_comes_twice)
{
	use_setting("DUPLICATE", "1");
	struct pair pair = send_datagrams(20);
	for (int i = 0; i < 2 * 20; i++)
		CHECK_EQ(next_datagram(pair), i / 2);
}

TEST(datagrams_change_places)
{
	use_setting("REORDER", "1");
	/* So that the second of each two is posted while the first still waits. */
	use_setting("DELAY", "300ms");
	struct pair pair = send_datagrams(20);
	for (int i = 0; i < 20; i++)
		CHECK_EQ(next_datagram(pair), i ^ 1);
}

TEST(every_datagram_is_marked)
{
	enum { IPV4_TOS = 21, CE = 3 };
	use_setting("ECN", "1");
	struct pair pair = send_datagrams(1);
	next_datagram(pair);
	CHECK_EQ(pair.b->buffer.data[IPV4_TOS], CE);
}

TEST(a_delay_needs_no_polling)
{
	use_setting("DELAY", "40ms");
	struct pair pair = pair_of(IBV_QPT_RC);
	fill_pattern(pair.a->buffer.data, 100, 1);
	int64_t start = now_ms();
	post_new(pair.a, IBV_WR_RDMA_WRITE, 100);
	await_write(pair.b->buffer.data + 99);
	CHECK(now_ms() - start >= 39);
	EXPECT_OK(pair.a->send_cq);
	CHECK(now_ms() - start >= 79);
	CHECK_PATTERN(pair.b->buffer.data, 100, 1);
}

TEST(some_datagrams)
{
	struct pair pair = send_datagrams(DATAGRAMS);
	CHECK(next_datagram(pair) < DATAGRAMS);
}

static void lose_everything(int channel, int unused)
{
	(void)unused;
	use_setting("DROP", "1");
	struct options options = default_options(IBV_QPT_RC);
	post_new(connect_over(channel, endpoint_open(&options)), IBV_WR_RDMA_WRITE, 1);
	tell_done(channel);
	hear_done(channel);
}

/* With one try, any packet that is sent again is an early resend. */
TEST(a_peer_loses_its_acknowledgements)
{
	struct child child = child_start(lose_everything, 0);
	struct options options = default_options(IBV_QPT_RC);
	options.attr.retry_cnt = 0;
	struct endpoint *from = connect_over(child.channel, endpoint_open(&options));
	hear_done(child.channel);
	/* By the time that this is answered, we have heard what the child had to say. */
	shell("ferrule stats %d >/dev/null", getpid());
	COMPLETE_NEW(from, IBV_WR_RDMA_WRITE, 1, IBV_WC_RETRY_EXC_ERR);
	child_kill(child);
}

TEST(the_nth_call_fails)
{
	use_setting("FAIL_CALL", "ibv_reg_mr:2:ENOMEM, ibv_alloc_pd:3+:eagain, "
				 "ibv_open_device:1:EMFILE, ibv_create_comp_channel:1:ENFILE");
	record_messages();
	CHECK_REFUSED(ibv_open_device(MUST(ibv_get_device_list(NULL))[0]), EMFILE);
	EXPECT_MESSAGE("ibv_open_device: call 1 fails*FERRULE_FAIL_CALL");
	struct ibv_context *context = device_open(0);
	CHECK_REFUSED(ibv_create_comp_channel(context), ENFILE);
	MUST(ibv_create_comp_channel(context));

	struct ibv_pd *pd = MUST(ibv_alloc_pd(context));
	MUST(ibv_alloc_pd(context));
	for (int i = 0; i < 3; i++)
		CHECK_REFUSED(ibv_alloc_pd(context), EAGAIN);

	uint8_t *memory = memory_new(KIB);
	MUST(ibv_reg_mr(pd, memory, KIB, 0));
	CHECK_REFUSED(ibv_reg_mr(pd, memory, KIB, 0), ENOMEM);
	MUST(ibv_reg_mr(pd, memory, KIB, 0));
}

TEST(a_failed_call_has_no_effect)
{
	use_setting("FAIL_CALL", "ibv_post_send:1:EIO,ibv_wr_complete:1:EIO,ibv_poll_cq:1:EIO,"
				 "ibv_destroy_qp:1:EBUSY");
	struct pair pair = pair_of(IBV_QPT_RC);
	struct ibv_wc wc;
	CHECK_EQ(ibv_poll_cq(pair.a->send_cq, 1, &wc), -EIO);
	CHECK_EQ(ibv_destroy_qp(pair.a->qp), EBUSY);

	struct request request = request_new(pair.a, IBV_WR_RDMA_WRITE, 100);
	struct ibv_send_wr wr = to_send_wr(pair.a, &request), *bad = NULL;
	CHECK_EQ(ibv_post_send(pair.a->qp, &wr, &bad), EIO);
	CHECK(bad == &wr);
	EXPECT_NOTHING(pair.a->send_cq);
	transfer(pair, IBV_WR_RDMA_WRITE, 100);

	struct options options = default_options(IBV_QPT_RC);
	options.api = BUILDERS;
	pair = pair_open(&options);
	request = request_new(pair.a, IBV_WR_RDMA_WRITE, 100);
	CHECK_EQ(try_post(pair.a, &request), EIO);
	EXPECT_NOTHING(pair.a->send_cq);
	transfer(pair, IBV_WR_RDMA_WRITE, 100);
}
