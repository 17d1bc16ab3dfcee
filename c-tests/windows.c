/* Memory windows of both types, and invalidation. */
#include "support/work.h"

enum {
	OFFSET = 1000,
	LENGTH = 2000,
	READ_WRITE = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE
};

static const enum ibv_mw_type TYPES[] = { IBV_MW_TYPE_1, IBV_MW_TYPE_2 };

/* A window of b, on the middle of a region that peers cannot reach otherwise. */
struct scene {
	struct pair pair;
	struct buffer region;
	struct ibv_mw *mw;
	struct ibv_mw_bind_info info;
	uint32_t rkey;
};

static struct scene scene_on(enum ibv_qp_type qp_type, enum ibv_mw_type type, enum api api)
{
	note("type %d on %s, API %d", type, type_name(qp_type), api);
	struct options options = default_options(qp_type);
	options.api = api;
	options.more_send_ops = IBV_QP_EX_WITH_BIND_MW | IBV_QP_EX_WITH_LOCAL_INV;
	if (qp_type == IBV_QPT_RC)
		options.more_send_ops |= IBV_QP_EX_WITH_SEND_WITH_INV;

	struct scene scene = { .pair = pair_open(&options) };
	scene.region = buffer_new(scene.pair.b->pd, 2 * LENGTH,
				  IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND);
	scene.mw = MUST(ibv_alloc_mw(scene.pair.b->pd, type));
	scene.info = (struct ibv_mw_bind_info){ scene.region.mr,
						(uintptr_t)scene.region.data + OFFSET, LENGTH,
						READ_WRITE };
	scene.rkey = scene.mw->rkey;
	return scene;
}

static struct scene scene_new(enum ibv_mw_type type)
{
	return scene_on(IBV_QPT_RC, type, POST_SEND);
}

static int try_bind(struct scene *scene)
{
	struct endpoint *owner = scene->pair.b;
	if (scene->mw->type == IBV_MW_TYPE_1) {
		struct ibv_mw_bind bind = { .send_flags = IBV_SEND_SIGNALED,
					    .bind_info = scene->info };
		int error = ibv_bind_mw(owner->qp, scene->mw, &bind);
		scene->rkey = scene->mw->rkey;
		return error;
	}

	scene->rkey = ibv_inc_rkey(scene->rkey);
	if (owner->options.api == BUILDERS) {
		struct ibv_qp_ex *qp = MUST(ibv_qp_to_qp_ex(owner->qp));
		ibv_wr_start(qp);
		qp->wr_flags = IBV_SEND_SIGNALED;
		ibv_wr_bind_mw(qp, scene->mw, scene->rkey, &scene->info);
		return ibv_wr_complete(qp);
	}
	struct ibv_send_wr *bad, wr = {
		.opcode = IBV_WR_BIND_MW,
		.send_flags = IBV_SEND_SIGNALED,
		.bind_mw = { scene->mw, scene->rkey, scene->info },
	};
	return ibv_post_send(owner->qp, &wr, &bad);
}

static void bind_window(struct scene *scene)
{
	CHECK_OK(try_bind(scene));
	CHECK_EQ(EXPECT_OK(scene->pair.b->send_cq).opcode, IBV_WC_BIND_MW);
}

static struct request through_window(const struct scene *scene, enum ibv_wr_opcode opcode)
{
	struct request request = request_new(scene->pair.a, opcode, LENGTH);
	request.remote_addr = scene->info.mw_access_flags & IBV_ACCESS_ZERO_BASED ?
				      0 :
				      scene->info.addr;
	request.rkey = scene->rkey;
	return request;
}

static void check_open(struct scene *scene)
{
	uint8_t *window = scene->region.data + OFFSET, *local = scene->pair.a->buffer.data;
	fill_pattern(local, LENGTH, scene->rkey);
	struct request request = through_window(scene, IBV_WR_RDMA_WRITE);
	COMPLETE(scene->pair.a, &request, IBV_WC_SUCCESS);
	await_write(&window[LENGTH - 1]);
	CHECK_PATTERN(window, LENGTH, scene->rkey);

	if (scene->pair.a->options.type == IBV_QPT_RC) {
		fill_blank(local, LENGTH);
		request.opcode = IBV_WR_RDMA_READ;
		COMPLETE(scene->pair.a, &request, IBV_WC_SUCCESS);
		CHECK_PATTERN(local, LENGTH, scene->rkey);
	}
	fill_blank(window, LENGTH);
	CHECK_BLANK(scene->region.data, scene->region.length);
}

/* This breaks the connection, so it is the last step of a scene. */
static void check_refused(struct scene *scene, struct request request)
{
	fill_pattern(scene->pair.a->buffer.data, LENGTH, 1);
	COMPLETE(scene->pair.a, &request, IBV_WC_REM_ACCESS_ERR);
	CHECK_BLANK(scene->region.data, scene->region.length);
}

static void check_closed(struct scene *scene)
{
	check_refused(scene, through_window(scene, IBV_WR_RDMA_WRITE));
}

static void invalidate(struct endpoint *from, enum ibv_wr_opcode opcode, uint32_t rkey)
{
	struct request request = request_new(from, opcode, 0);
	request.rkey = rkey;
	post(from, &request);
}

TEST(a_bound_window_grants_access)
{
	FOR_EACH(qp_type, CONNECTED_TYPES) {
		FOR_EACH(type, TYPES) {
			FOR_EACH(api, APIS) {
				struct scene scene = scene_on(*qp_type, *type, *api);
				bind_window(&scene);
				check_open(&scene);
			}
		}
	}
}

TEST(and_nothing_more)
{
	FOR_EACH(type, TYPES) {
		struct scene scene = scene_new(*type);
		check_closed(&scene);

		for (int shift = -1; shift <= 1; shift += 2) {
			scene = scene_new(*type);
			bind_window(&scene);
			struct request request = through_window(&scene, IBV_WR_RDMA_WRITE);
			request.remote_addr += shift;
			check_refused(&scene, request);
		}

		scene = scene_new(*type);
		scene.info.mw_access_flags = IBV_ACCESS_REMOTE_READ;
		bind_window(&scene);
		check_closed(&scene);
	}
}

TEST(type_2_can_be_zero_based)
{
	struct scene scene = scene_new(IBV_MW_TYPE_2);
	scene.info.mw_access_flags |= IBV_ACCESS_ZERO_BASED;
	bind_window(&scene);
	check_open(&scene);
}

TEST(type_1_cannot_be_zero_based)
{
	struct scene scene = scene_new(IBV_MW_TYPE_1);
	bind_window(&scene);
	scene.info.mw_access_flags |= IBV_ACCESS_ZERO_BASED;
	CHECK_EQ(try_bind(&scene), EINVAL);
	scene.info.mw_access_flags = READ_WRITE;
	check_open(&scene);
}

TEST(only_type_2_belongs_to_one_queue_pair)
{
	FOR_EACH(type, TYPES) {
		struct scene scene = scene_new(*type);
		bind_window(&scene);
		scene.pair = pair_sibling(scene.pair);
		if (*type == IBV_MW_TYPE_1)
			check_open(&scene);
		else
			check_closed(&scene);
	}
}

TEST(binding_type_1_again_ends_the_old_key)
{
	struct scene scene = scene_new(IBV_MW_TYPE_1);
	bind_window(&scene);
	struct request old = through_window(&scene, IBV_WR_RDMA_WRITE);
	bind_window(&scene);
	check_open(&scene);
	check_refused(&scene, old);
}

TEST(a_length_of_zero_unbinds_type_1)
{
	struct scene scene = scene_new(IBV_MW_TYPE_1);
	bind_window(&scene);
	scene.info.length = 0;
	bind_window(&scene);
	CHECK_OK(ibv_dereg_mr(scene.region.mr));
	check_closed(&scene);
}

TEST(local_invalidation)
{
	FOR_EACH(api, APIS) {
		struct scene scene = scene_on(IBV_QPT_RC, IBV_MW_TYPE_2, *api);
		for (int round = 0; round < 2; round++) {
			bind_window(&scene);
			check_open(&scene);
			invalidate(scene.pair.b, IBV_WR_LOCAL_INV, scene.rkey);
			CHECK_EQ(EXPECT_OK(scene.pair.b->send_cq).opcode, IBV_WC_LOCAL_INV);
		}
		check_closed(&scene);
	}
}

TEST(remote_invalidation)
{
	FOR_EACH(api, APIS) {
		struct scene scene = scene_on(IBV_QPT_RC, IBV_MW_TYPE_2, *api);
		bind_window(&scene);
		post_recv(scene.pair.b);
		invalidate(scene.pair.a, IBV_WR_SEND_WITH_INV, scene.rkey);
		CHECK_EQ(EXPECT_OK(scene.pair.a->send_cq).opcode, IBV_WC_SEND);
		struct ibv_wc wc = EXPECT_OK(scene.pair.b->recv_cq);
		CHECK_EQ(wc.wc_flags & (IBV_WC_WITH_INV | IBV_WC_WITH_IMM), IBV_WC_WITH_INV);
		CHECK_EQ(wc.invalidated_rkey, scene.rkey);
		check_closed(&scene);
	}
}

TEST(only_the_queue_pair_that_bound_it_invalidates_it)
{
	FOR_EACH(qp_type, CONNECTED_TYPES) {
		FOR_EACH(api, APIS) {
			struct scene scene = scene_on(*qp_type, IBV_MW_TYPE_2, *api);
			struct pair other = pair_sibling(scene.pair);
			bind_window(&scene);
			invalidate(other.b, IBV_WR_LOCAL_INV, scene.rkey);
			EXPECT(other.b->send_cq, IBV_WC_MW_BIND_ERR);
			check_open(&scene);
		}
	}

	struct scene scene = scene_new(IBV_MW_TYPE_2);
	struct pair other = pair_sibling(scene.pair);
	bind_window(&scene);
	post_recv(other.b);
	invalidate(other.a, IBV_WR_SEND_WITH_INV, scene.rkey);
	CHECK(next_completion(other.a->send_cq).status != IBV_WC_SUCCESS);
	check_open(&scene);
}

TEST(type_1_cannot_be_invalidated)
{
	struct scene scene = scene_new(IBV_MW_TYPE_1);
	bind_window(&scene);
	struct pair local = pair_sibling(scene.pair), remote = pair_sibling(scene.pair);

	/* Devices differ in the status that they give. */
	invalidate(local.b, IBV_WR_LOCAL_INV, scene.rkey);
	CHECK(next_completion(local.b->send_cq).status != IBV_WC_SUCCESS);
	post_recv(remote.b);
	invalidate(remote.a, IBV_WR_SEND_WITH_INV, scene.rkey);
	CHECK(next_completion(remote.a->send_cq).status != IBV_WC_SUCCESS);
	check_open(&scene);
}

static void check_bind_fails(struct scene *scene)
{
	CHECK_OK(try_bind(scene));
	EXPECT(scene->pair.b->send_cq, IBV_WC_MW_BIND_ERR);
	CHECK_STATE(scene->pair.b, IBV_QPS_ERR);
}

TEST(bad_binds)
{
	FOR_EACH(type, TYPES) {
		struct scene scene = scene_new(*type);
		scene.info.length = scene.region.length;
		check_bind_fails(&scene);

		const unsigned int too_few[] = { IBV_ACCESS_LOCAL_WRITE, IBV_ACCESS_MW_BIND };
		FOR_EACH(access, too_few) {
			scene = scene_new(*type);
			scene.info.mr = MUST(ibv_reg_mr(scene.pair.b->pd, scene.region.data,
							2 * LENGTH, *access));
			check_bind_fails(&scene);
		}
	}

	struct scene scene = scene_new(IBV_MW_TYPE_2);
	bind_window(&scene);
	check_bind_fails(&scene);

	scene = scene_new(IBV_MW_TYPE_2);
	scene.mw = MUST(ibv_alloc_mw(MUST(ibv_alloc_pd(scene.pair.b->context)), IBV_MW_TYPE_2));
	scene.rkey = scene.mw->rkey;
	check_bind_fails(&scene);
}

TEST(a_zero_based_region_takes_no_window)
{
	FOR_EACH(type, TYPES) {
		struct scene scene = scene_new(*type);
		scene.info.mr = MUST(ibv_reg_mr(scene.pair.b->pd, scene.region.data, LENGTH,
						FULL_ACCESS | IBV_ACCESS_ZERO_BASED));
		scene.info.addr = 0;
		check_bind_fails(&scene);
	}
}

TEST(a_bound_window_holds_its_region)
{
	FOR_EACH(type, TYPES) {
		struct scene scene = scene_new(*type);
		bind_window(&scene);
		CHECK_EQ(ibv_dereg_mr(scene.region.mr), EBUSY);
		check_open(&scene);
		CHECK_OK(ibv_dealloc_mw(scene.mw));
		check_closed(&scene);
		CHECK_OK(ibv_dereg_mr(scene.region.mr));
	}
}
