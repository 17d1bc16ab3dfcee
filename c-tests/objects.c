/* Creating and destroying objects: bad arguments, limits and objects in use. */
#include "support/stress.h"

static struct endpoint *rc_endpoint(void)
{
	struct options options = default_options(IBV_QPT_RC);
	return endpoint_open(&options);
}

TEST(bad_completion_queues)
{
	struct ibv_context *context = device_open(0);
	int max_cqe = device_attr(context).orig_attr.max_cqe;
	CHECK_REFUSED(ibv_create_cq(context, 0, NULL, NULL, 0), EINVAL);
	CHECK_REFUSED(ibv_create_cq(context, -1, NULL, NULL, 0), EINVAL);
	CHECK_REFUSED(ibv_create_cq(context, max_cqe + 1, NULL, NULL, 0), EINVAL);
	CHECK_REFUSED(ibv_create_cq(context, 1, NULL, NULL, -1), EINVAL);
	CHECK_REFUSED(ibv_create_cq(context, 1, NULL, NULL, context->num_comp_vectors), EINVAL);
	CHECK_OK(ibv_destroy_cq(MUST(ibv_create_cq(context, max_cqe, NULL, NULL, 0))));

	const uint64_t absent[] = { IBV_WC_EX_WITH_TM_INFO, UINT64_C(1) << 40 };
	FOR_EACH(flag, absent) {
		struct ibv_cq_init_attr_ex attr = { .cqe = 1, .wc_flags = *flag };
		CHECK_REFUSED(ibv_create_cq_ex(context, &attr), EOPNOTSUPP);
	}
}

TEST(bad_queue_pairs)
{
	struct endpoint *endpoint = rc_endpoint();
	struct ibv_device_attr device = device_attr(endpoint->context).orig_attr;
	CHECK_BAD_QP(endpoint, cap.max_send_wr, device.max_qp_wr + 1, EINVAL);
	CHECK_BAD_QP(endpoint, cap.max_recv_wr, device.max_qp_wr + 1, EINVAL);
	CHECK_BAD_QP(endpoint, cap.max_send_sge, device.max_sge + 1, EINVAL);
	CHECK_BAD_QP(endpoint, cap.max_recv_sge, device.max_sge + 1, EINVAL);
	CHECK_BAD_QP(endpoint, cap.max_inline_data, 1 * MIB, EINVAL);
	CHECK_BAD_QP(endpoint, send_cq, NULL, EINVAL);
	CHECK_BAD_QP(endpoint, recv_cq, NULL, EINVAL);
	CHECK_BAD_QP(endpoint, comp_mask, 0, EINVAL);
	CHECK_BAD_QP(endpoint, qp_type, IBV_QPT_RAW_PACKET, EOPNOTSUPP);
	CHECK_BAD_QP(endpoint, comp_mask, IBV_QP_INIT_ATTR_PD | 1u << 25, EOPNOTSUPP);
	/* This fails if a refused creation kept a hold on anything. */
	endpoint_close(endpoint);
}

TEST(the_largest_queue_pair_works)
{
	struct ibv_device_attr device = device_attr(device_open(0)).orig_attr;
	struct options options = default_options(IBV_QPT_RC);
	options.cap.max_send_wr = options.cap.max_recv_wr = device.max_qp_wr;
	options.cap.max_send_sge = options.cap.max_recv_sge = device.max_sge;
	transfer(pair_open(&options), IBV_WR_SEND, 100);
}

TEST(bad_shared_receive_queues)
{
	struct endpoint *endpoint = rc_endpoint();
	struct ibv_device_attr device = device_attr(endpoint->context).orig_attr;
	const struct ibv_srq_attr bad[] = {
		{ .max_wr = 0, .max_sge = 1 },
		{ .max_wr = device.max_srq_wr + 1, .max_sge = 1 },
		{ .max_wr = 1, .max_sge = device.max_srq_sge + 1 },
	};
	FOR_EACH(attr, bad)
		CHECK_REFUSED(
			ibv_create_srq(endpoint->pd, &(struct ibv_srq_init_attr){ .attr = *attr }),
			EINVAL);
	endpoint_close(endpoint);
}

TEST(bad_address_handles)
{
	struct endpoint *endpoint = rc_endpoint();
	struct ibv_ah_attr good = path_to(endpoint, device_gid(endpoint->context, 0));
	struct ibv_ah_attr bad[] = { good, good, good };
	bad[0].is_global = 0;
	bad[1].port_num = 2;
	bad[2].grh.sgid_index = port_attr(endpoint->context).gid_tbl_len;
	FOR_EACH(attr, bad)
		CHECK_REFUSED(ibv_create_ah(endpoint->pd, attr), EINVAL);
	endpoint_close(endpoint);
}

TEST(absent_features_say_so)
{
	struct endpoint *endpoint = rc_endpoint();
	struct ibv_srq_init_attr_ex tagged = { .comp_mask = IBV_SRQ_INIT_ATTR_TYPE,
					       .srq_type = IBV_SRQT_TM };
	CHECK_REFUSED(ibv_create_srq_ex(endpoint->context, &tagged), EOPNOTSUPP);
	struct ibv_wq_init_attr wq = {
		.max_wr = 1, .max_sge = 1, .pd = endpoint->pd, .cq = endpoint->recv_cq
	};
	CHECK_REFUSED(ibv_create_wq(endpoint->context, &wq), EOPNOTSUPP);
	struct ibv_flow_attr flow = { .size = sizeof(flow), .port = PORT };
	CHECK_REFUSED(ibv_create_flow(endpoint->qp, &flow), EOPNOTSUPP);
}

TEST(objects_in_use_stay_and_still_work)
{
	struct options options = default_options(IBV_QPT_RC);
	options.use_srq = options.use_channel = true;
	struct pair pair = pair_open(&options);
	CHECK_EQ(ibv_dealloc_pd(pair.b->pd), EBUSY);
	CHECK_EQ(ibv_destroy_cq(pair.b->send_cq), EBUSY);
	CHECK_EQ(ibv_destroy_cq(pair.b->recv_cq), EBUSY);
	CHECK_EQ(ibv_destroy_srq(pair.b->srq), EBUSY);
	CHECK_EQ(ibv_destroy_comp_channel(pair.b->channel), EBUSY);
	transfer(pair, IBV_WR_SEND, 3000);
	pair_close(pair);
}

TEST(each_kind_of_object_holds_its_domain)
{
	struct endpoint *endpoint = rc_endpoint();
	struct ibv_pd *pd = MUST(ibv_alloc_pd(endpoint->context));

	struct ibv_mr *mr = buffer_new(pd, 8, 0).mr;
	CHECK_EQ(ibv_dealloc_pd(pd), EBUSY);
	CHECK_OK(ibv_dereg_mr(mr));

	struct ibv_mw *mw = MUST(ibv_alloc_mw(pd, IBV_MW_TYPE_1));
	CHECK_EQ(ibv_dealloc_pd(pd), EBUSY);
	CHECK_OK(ibv_dealloc_mw(mw));

	struct ibv_ah_attr path = path_to(endpoint, device_gid(endpoint->context, 0));
	struct ibv_ah *ah = MUST(ibv_create_ah(pd, &path));
	CHECK_EQ(ibv_dealloc_pd(pd), EBUSY);
	CHECK_OK(ibv_destroy_ah(ah));

	struct ibv_srq_init_attr srq_attr = { .attr = { .max_wr = 1, .max_sge = 1 } };
	struct ibv_srq *srq = MUST(ibv_create_srq(pd, &srq_attr));
	CHECK_EQ(ibv_dealloc_pd(pd), EBUSY);
	CHECK_OK(ibv_destroy_srq(srq));

	struct ibv_qp_init_attr_ex qp_attr = qp_init_attr(endpoint);
	qp_attr.pd = pd;
	struct ibv_qp *qp = MUST(ibv_create_qp_ex(endpoint->context, &qp_attr));
	CHECK_EQ(ibv_dealloc_pd(pd), EBUSY);
	CHECK_OK(ibv_destroy_qp(qp));

	CHECK_OK(ibv_dealloc_pd(pd));
}

TEST(objects_of_another_context_are_refused)
{
	struct endpoint *endpoint = rc_endpoint(), *other = rc_endpoint();
	CHECK_BAD_QP(endpoint, send_cq, other->send_cq, EINVAL);
	CHECK_BAD_QP(endpoint, recv_cq, other->recv_cq, EINVAL);
}

static void open_use_and_close(int rounds)
{
	for (int round = 0; round < rounds; round++) {
		FOR_EACH(type, ALL_TYPES) {
			struct options options = default_options(*type);
			options.use_channel = true;
			options.job_id = 100 + round;
			struct pair pair = pair_open(&options);
			transfer(pair, IBV_WR_SEND, 8);
			pair_close(pair);
		}
	}
}

TEST(closing_the_device_gives_every_descriptor_back)
{
	open_use_and_close(1);
	int before = open_descriptors();
	open_use_and_close(3);
	CHECK_EQ(open_descriptors(), before);
}

TEST(contexts_of_an_open_device_leave_no_descriptors)
{
	device_open(0);
	open_use_and_close(1);
	int before = open_descriptors();
	open_use_and_close(2 * ENTROPY_SOCKETS);
	CHECK(open_descriptors() <= before + ENTROPY_SOCKETS);
}
