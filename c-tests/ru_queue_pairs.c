/* Creating RU queue pairs, their numbers and their states. */
#include "support/job.h"
#include "support/work.h"

enum { JOB = 42 };

static struct ibv_qp *try_create(struct endpoint *endpoint, int64_t qpn, bool with_key)
{
	endpoint->options.qpn = qpn;
	struct ibv_qp_init_attr_ex attr = qp_init_attr(endpoint);
	if (!with_key)
		attr.comp_mask &= ~IBV_QP_INIT_ATTR_JKEY;
	return ibv_create_qp_ex(endpoint->context, &attr);
}

TEST(a_chosen_number_is_honoured)
{
	const uint32_t numbers[] = { 0, 0xf00a, relative_qpn(4095, 4095), absolute_qpn(7, 0) };
	FOR_EACH(qpn, numbers) {
		note("QPN %#x", *qpn);
		struct endpoint *b = ru_open(JOB, *qpn), *a = ru_open(JOB, ANY_QPN);
		CHECK_EQ(b->qp->qp_num, *qpn);
		CHECK_EQ(b->qp->qp_type, IBV_QPT_RU);
		CHECK_EQ(b->qp->state, IBV_QPS_RTS);
		CHECK_STATE(b, IBV_QPS_RTS);
		transfer(pair_connect(a, b), IBV_WR_SEND, 100);
		pair_close((struct pair){ a, b });
	}
}

TEST(the_device_chooses_a_number)
{
	struct endpoint *endpoint = ru_open(JOB, ANY_QPN);
	uint32_t first = endpoint->qp->qp_num;
	uint32_t second = MUST(try_create(endpoint, ANY_QPN, true))->qp_num;
	uint32_t keyless = MUST(try_create(endpoint, ANY_QPN, false))->qp_num;

	CHECK(first != second);
	CHECK_EQ((first | second) & (IBV_QPN_UET_ABSOLUTE_ADDR_BIT | IBV_QPN_UET_RESERVED_MASK), 0);
	CHECK(keyless & IBV_QPN_UET_ABSOLUTE_ADDR_BIT);
	CHECK_EQ(second & IBV_QPN_UET_PID_ON_FEP_MASK, first & IBV_QPN_UET_PID_ON_FEP_MASK);
	CHECK_EQ(keyless & IBV_QPN_UET_PID_ON_FEP_MASK, first & IBV_QPN_UET_PID_ON_FEP_MASK);
}

TEST(bad_numbers)
{
	struct endpoint *endpoint = ru_open(JOB, relative_qpn(3, 1));
	CHECK_REFUSED(try_create(endpoint, relative_qpn(3, 2) | 1 << 24, true), EINVAL);
	CHECK_REFUSED(try_create(endpoint, relative_qpn(3, 2), false), EINVAL);
	CHECK_REFUSED(try_create(endpoint, relative_qpn(3, 1), true), EADDRINUSE);
	MUST(try_create(endpoint, absolute_qpn(3, 2), false));

	/* Even in another job. */
	endpoint->job_key =
		MUST(ibv_create_jkey(endpoint->pd, MUST(job_alloc(endpoint->context, JOB + 1))));
	CHECK_REFUSED(try_create(endpoint, relative_qpn(3, 1), true), EADDRINUSE);
	CHECK_OK(ibv_destroy_qp(endpoint->qp));
	MUST(try_create(endpoint, relative_qpn(3, 1), true));
}

TEST(a_domain_keeps_its_pid_on_fep)
{
	struct endpoint *owner = ru_open(JOB, relative_qpn(3, 1)), *other = ru_open(JOB, ANY_QPN);
	CHECK(try_create(owner, relative_qpn(4, 1), true) == NULL);

	other->pd = MUST(ibv_alloc_pd(other->context));
	CHECK_REFUSED(try_create(other, absolute_qpn(3, 2), false), EADDRINUSE);
	endpoint_close(owner);
	MUST(try_create(other, absolute_qpn(3, 2), false));
}

TEST(bad_attributes)
{
	struct endpoint *endpoint = ru_open(JOB, ANY_QPN);
	struct ibv_job_key *foreign =
		MUST(ibv_create_jkey(MUST(ibv_alloc_pd(endpoint->context)), endpoint->job));
	CHECK_BAD_QP(endpoint, job_key, foreign, EINVAL);
	CHECK_BAD_QP(endpoint, send_cq, NULL, EINVAL);
	CHECK_BAD_QP(endpoint, recv_cq, NULL, EINVAL);
	CHECK_BAD_QP(endpoint, qp_attr, NULL, EINVAL);
	CHECK_BAD_QP(endpoint, qp_attr_mask, IBV_QP_TIMEOUT, EINVAL);

	endpoint->options.attr.qp_state = IBV_QPS_INIT;
	CHECK_BAD_QP(endpoint, qp_attr_mask, IBV_QP_STATE, EINVAL);
	endpoint->options.attr.port_num = 2;
	CHECK_BAD_QP(endpoint, qp_attr_mask, IBV_QP_PORT, EINVAL);

	endpoint->options.api = BUILDERS;
	CHECK_BAD_QP(endpoint, send_ops_flags, IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD, EOPNOTSUPP);
	CHECK_OK(ibv_destroy_jkey(foreign));
	endpoint_close(endpoint);
}

TEST(the_new_attributes_are_for_ru_only)
{
	const uint32_t masks[] = { IBV_QP_INIT_ATTR_QP_ATTR, IBV_QP_INIT_ATTR_QP_SEMANTICS,
				   IBV_QP_INIT_ATTR_SRC_ID, IBV_QP_INIT_ATTR_JKEY };
	struct endpoint *endpoint = ru_open(JOB, ANY_QPN);
	endpoint->options.semantics = &(struct ibv_qp_semantics){ 0 };
	FOR_EACH(type, ROCE_TYPES) {
		FOR_EACH(mask, masks) {
			struct ibv_qp_init_attr_ex attr = qp_init_attr(endpoint);
			attr.qp_type = *type;
			attr.comp_mask = IBV_QP_INIT_ATTR_PD | *mask;
			CHECK_REFUSED(ibv_create_qp_ex(endpoint->context, &attr), EOPNOTSUPP);
		}
	}
}

TEST(the_state_table)
{
	static const struct {
		enum ibv_qp_state to;
		bool allowed;
	} walk[] = {
		{ IBV_QPS_RTS, true },	 { IBV_QPS_ERR, true }, { IBV_QPS_RTS, false },
		{ IBV_QPS_RESET, true }, { IBV_QPS_ERR, true }, { IBV_QPS_RESET, true },
		{ IBV_QPS_RTS, true },
	};
	struct pair pair = pair_of(IBV_QPT_RU);
	CHECK_EQ(set_state(pair.a->qp, IBV_QPS_INIT), EOPNOTSUPP);
	CHECK_EQ(set_state(pair.a->qp, IBV_QPS_RTR), EOPNOTSUPP);

	enum ibv_qp_state state = IBV_QPS_RTS;
	FOR_EACH(step, walk) {
		note("from state %d to %d", state, step->to);
		CHECK_STATE(pair.a, state);
		CHECK_EQ(set_state(pair.a->qp, step->to) == 0, step->allowed);
		state = step->allowed ? step->to : state;
	}
	transfer(pair, IBV_WR_SEND, 3000);
	transfer((struct pair){ pair.b, pair.a }, IBV_WR_SEND, 3000);
}

TEST(attributes_apply_and_read_back)
{
	struct ibv_qp *qp = ru_open(JOB, ANY_QPN)->qp;
	CHECK_EQ(query_qp(qp).path_mtu, IBV_MTU_1024);

	int mask = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS |
		   IBV_QP_PATH_MTU;
	struct ibv_qp_attr attr = {
		.qp_state = IBV_QPS_RTS,
		.port_num = PORT,
		.qp_access_flags = IBV_ACCESS_REMOTE_READ,
		.path_mtu = IBV_MTU_512,
	};
	CHECK_EQ(ibv_modify_qp(qp, &attr, mask & ~IBV_QP_STATE), EINVAL);
	CHECK_EQ(ibv_modify_qp(qp, &attr, mask | IBV_QP_SQ_PSN), EINVAL);
	CHECK_EQ(query_qp(qp).path_mtu, IBV_MTU_1024);

	CHECK_OK(ibv_modify_qp(qp, &attr, mask));
	attr = query_qp(qp);
	CHECK_EQ(attr.port_num, PORT);
	CHECK_EQ(attr.qp_access_flags, IBV_ACCESS_REMOTE_READ);
	CHECK_EQ(attr.path_mtu, IBV_MTU_512);
}

TEST(the_error_state_flushes)
{
	struct pair pair = pair_of(IBV_QPT_RU);
	/* With no receive at the peer, the send stays in flight. */
	post_new(pair.a, IBV_WR_SEND, 3000);
	post_recv(pair.a);
	EXPECT_NOTHING(pair.a->send_cq);

	CHECK_OK(set_state(pair.a->qp, IBV_QPS_ERR));
	CHECK_EQ(EXPECT(pair.a->send_cq, IBV_WC_WR_FLUSH_ERR).wr_id, SEND_ID);
	CHECK_EQ(EXPECT(pair.a->recv_cq, IBV_WC_WR_FLUSH_ERR).wr_id, RECV_ID);
	COMPLETE_NEW(pair.a, IBV_WR_SEND, 8, IBV_WC_WR_FLUSH_ERR);

	CHECK_OK(set_state(pair.a->qp, IBV_QPS_RESET));
	struct request request = request_new(pair.a, IBV_WR_SEND, 8);
	CHECK_EQ(try_post(pair.a, &request), EINVAL);
	CHECK_OK(set_state(pair.a->qp, IBV_QPS_RTS));
	/* A try of the flushed send may still be on its way, and would take the receive. */
	transfer(pair, IBV_WR_RDMA_WRITE, 100);
	transfer(pair, IBV_WR_SEND, 100);
}

TEST(a_shared_receive_queue)
{
	struct options options = default_options(IBV_QPT_RU);
	options.use_srq = true;
	struct pair first = pair_open(&options), second = pair_sibling(first);
	transfer(first, IBV_WR_SEND, 3000);
	transfer(second, IBV_WR_SEND_WITH_IMM, 3000);
}

/* An endpoint whose PD has no RU queue pair yet, and so no PIDonFEP. */
static struct endpoint *in_new_domain(struct endpoint *endpoint)
{
	endpoint->pd = MUST(ibv_alloc_pd(endpoint->context));
	endpoint->job_key = MUST(ibv_create_jkey(endpoint->pd, endpoint->job));
	return endpoint;
}

/* Its PIDonFEP is too low for a RoCE number to have it. */
static struct endpoint *ru_model(void)
{
	struct endpoint *model = ru_open(JOB, relative_qpn(3, 1));
	model->options.cap = (struct ibv_qp_cap){ 1, 1, 1, 1, 0 };
	return model;
}

TEST(the_number_of_a_roce_queue_pair_is_in_use)
{
	struct endpoint *ru = ru_model();
	FOR_EACH(type, ROCE_TYPES) {
		note("%s", type_name(*type));
		struct pair roce = pair_of(*type);
		uint32_t number = roce.b->qp->qp_num;
		CHECK_REFUSED(try_create(in_new_domain(ru), number, true), EADDRINUSE);
		transfer(roce, IBV_WR_SEND, 100);

		pair_close(roce);
		struct ibv_qp *successor = MUST(try_create(ru, number, true));
		CHECK_EQ(successor->qp_num, number);
		CHECK_OK(ibv_destroy_qp(successor));
		CHECK_OK(ibv_destroy_jkey(ru->job_key));
		CHECK_OK(ibv_dealloc_pd(ru->pd));
	}
}

TEST(a_new_roce_number_is_not_that_of_an_ru_queue_pair)
{
	enum { TAKEN = 32 };
	struct endpoint *ru = ru_model();
	struct options options = default_options(IBV_QPT_RC);
	struct endpoint *rc = endpoint_open(&options);

	/* Those that would come next, and stay clear of the model's PIDonFEP. */
	uint32_t first = rc->qp->qp_num + 1, end = first;
	for (; end < first + TAKEN && (end & IBV_QPN_UET_PID_ON_FEP_MASK) > 3; end++)
		MUST(try_create(in_new_domain(ru), end, true));
	for (int i = 0; i < 2 * TAKEN; i++) {
		uint32_t number = endpoint_sibling(rc)->qp->qp_num;
		CHECK(number < first || number >= end);
	}
}

TEST(a_new_ru_number_is_not_that_of_a_roce_queue_pair)
{
	enum { RESOURCE_INDICES = 4096 };
	struct endpoint *ru = in_new_domain(ru_model());
	struct options options = default_options(IBV_QPT_RC);
	uint32_t taken = endpoint_open(&options)->qp->qp_num;

	/* The PD gets the PIDonFEP in that number, and then every resource index that is free. */
	MUST(try_create(ru, absolute_qpn(taken & IBV_QPN_UET_PID_ON_FEP_MASK, 0), false));
	for (int i = 0; i < RESOURCE_INDICES - 1; i++)
		CHECK(MUST(try_create(ru, ANY_QPN, true))->qp_num != taken);
	CHECK_REFUSED(try_create(ru, ANY_QPN, true), ENOSPC);
}

/* Programs use their rank as the PIDonFEP, and must not find such a number taken by chance. */
TEST(roce_numbers_leave_the_low_pids_on_fep_free)
{
	struct options options = default_options(IBV_QPT_RC);
	options.cap = (struct ibv_qp_cap){ 1, 1, 1, 1, 0 };
	struct endpoint *rc = endpoint_open(&options);
	for (int i = 0; i < 5000; i++)
		CHECK((endpoint_sibling(rc)->qp->qp_num & IBV_QPN_UET_PID_ON_FEP_MASK) >= 1024);
}
