/* Destroying N queue pairs takes time in proportion to N. */
#include <stdlib.h>

#include "support/stress.h"

enum { FEW = 400, FACTOR = 10, MANY = FACTOR * FEW };

/* `destroy` makes that many queue pairs, and gives the CPU time in which it destroyed them. */
static void check_linear(int64_t (*destroy)(int count))
{
	/* Caches make each one somewhat dearer among many. A search makes it FACTOR times as dear.
	 */
	enum { ATTEMPTS = 5, MOST_SLOWDOWN = 3 };
	int64_t few, many;
	for (int attempt = 0; attempt < ATTEMPTS; attempt++) {
		few = destroy(FEW);
		many = destroy(MANY);
		if (many <= MOST_SLOWDOWN * FACTOR * few)
			return;
	}
	FAIL("%d queue pairs take %ld us, and %d take %ld us", FEW, few, MANY, many);
}

static struct ibv_qp *create_sibling(const struct endpoint *model)
{
	struct ibv_qp_init_attr_ex attr = qp_init_attr(model);
	return MUST(ibv_create_qp_ex(model->context, &attr));
}

/* The newest go first, so that polling always finds completions of one that is left. */
static int64_t destroy_flushed(int count, bool polls)
{
	enum { RECEIVES = 16 };
	struct options options = default_options(IBV_QPT_RC);
	options.cap = (struct ibv_qp_cap){ 1, RECEIVES, 1, 1, 0 };
	options.cq_size = count * RECEIVES;
	struct endpoint *model = endpoint_open(&options), member = *model;
	struct ibv_qp *qps[MANY];
	for (int i = 0; i < count; i++) {
		member.qp = qps[i] = create_sibling(model);
		advance_to(&member, IBV_QPS_INIT);
		for (int receive = 0; receive < RECEIVES; receive++)
			post_recv_at(&member, i, 0, 0);
		CHECK_OK(set_state(member.qp, IBV_QPS_ERR));
	}

	struct ibv_wc wc;
	int polled = 0;
	int64_t start = thread_cpu_us();
	for (int left = count; left > 0; left--) {
		if (polls && polled < left * RECEIVES) {
			CHECK_EQ(ibv_poll_cq(model->recv_cq, 1, &wc), 1);
			CHECK_EQ(wc.status, IBV_WC_WR_FLUSH_ERR);
			CHECK_EQ(wc.wr_id, polled++ / RECEIVES);
		}
		CHECK_OK(ibv_destroy_qp(qps[left - 1]));
	}
	CHECK_EQ(ibv_poll_cq(model->recv_cq, 1, &wc), 0);
	int64_t used = thread_cpu_us() - start;
	endpoint_close(model);
	return used;
}

static int64_t destroy_without_polling(int count)
{
	return destroy_flushed(count, false);
}

static int64_t destroy_and_poll(int count)
{
	return destroy_flushed(count, true);
}

TEST(rc_queue_pairs_with_unpolled_completions)
{
	check_linear(destroy_without_polling);
}

TEST(rc_queue_pairs_with_a_poll_between_them)
{
	check_linear(destroy_and_poll);
}

static int64_t destroy_among_regions(int count)
{
	enum { REGIONS_EACH = 4 };
	static struct ibv_mr *regions[MANY * REGIONS_EACH];
	struct ibv_qp *qps[MANY];
	struct options options = default_options(IBV_QPT_RU);
	options.cap = (struct ibv_qp_cap){ 1, 1, 1, 1, 0 };
	struct endpoint *model = endpoint_open(&options);
	for (int i = 0; i < count * REGIONS_EACH; i++)
		regions[i] = MUST(ibv_reg_mr(model->pd, model->buffer.data + i, 1, FULL_ACCESS));
	for (int i = 0; i < count; i++) {
		qps[i] = create_sibling(model);
		CHECK_OK(ibv_attach_mr(qps[i], regions[i]));
	}

	int64_t start = thread_cpu_us();
	for (int i = 0; i < count; i++)
		CHECK_OK(ibv_destroy_qp(qps[i]));
	int64_t used = thread_cpu_us() - start;
	for (int i = 0; i < count * REGIONS_EACH; i++)
		CHECK_OK(ibv_dereg_mr(regions[i]));
	endpoint_close(model);
	return used;
}

TEST(ru_queue_pairs_among_many_regions)
{
	check_linear(destroy_among_regions);
}

/* Each that has sent leaves a PDC of its own behind, if it is an ordered RU queue pair. */
static int64_t destroy_after_traffic(int count)
{
	struct options options = default_options(IBV_QPT_RU);
	struct ibv_qp_semantics semantics = { .comp_mask = IBV_QP_SEMANTICS_MASK_MSG_ORDER,
					      .msg_order = IBV_ORDER_WAW };
	options.semantics = &semantics;
	options.cap = (struct ibv_qp_cap){ 1, 1, 1, 1, 0 };
	struct pair pair = pair_open(&options);
	struct endpoint member = *pair.a;
	struct ibv_qp *qps[MANY];
	for (int i = 0; i < count; i++) {
		member.qp = qps[i] = create_sibling(pair.a);
		transfer((struct pair){ &member, pair.b }, IBV_WR_RDMA_WRITE, 8);
	}

	int64_t start = thread_cpu_us();
	for (int i = 0; i < count; i++)
		CHECK_OK(ibv_destroy_qp(qps[i]));
	int64_t used = thread_cpu_us() - start;
	pair_close(pair);
	return used;
}

TEST(ordered_ru_queue_pairs_that_have_sent)
{
	check_linear(destroy_after_traffic);
}
