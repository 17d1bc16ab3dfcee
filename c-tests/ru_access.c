/* Who reaches a region: every class, job, queue pair and operation. */
#include "support/job.h"
#include "support/work.h"

enum { OWN_JOB = 42, OTHER_JOB = 43, LENGTH = 3000 };

/* An unrestricted region has neither bit. */
enum { BY_JOB = 1, BY_QP = 2, CLASSES = 4 };

struct scene {
	struct endpoint *initiator;
	uint32_t own_jkey, other_jkey;
	/* Two queue pairs of the region's domain and job; the first takes the attachment. */
	struct endpoint *attached, *sibling;
	/* Of the same job, but another domain. */
	struct endpoint *stranger;
	bool relative;
};

static struct scene scene_new(bool relative, enum api api)
{
	uint32_t (*number)(uint32_t, uint32_t) = relative ? relative_qpn : absolute_qpn;
	struct options options = default_options(IBV_QPT_RU);
	options.api = api;
	options.job_id = OWN_JOB;
	struct scene scene = { .initiator = endpoint_open(&options), .relative = relative };
	struct ibv_job *other = job_join(scene.initiator->context, OTHER_JOB, 0);
	scene.own_jkey = scene.initiator->job_key->jkey;
	scene.other_jkey = MUST(ibv_create_jkey(scene.initiator->pd, other))->jkey;

	scene.attached = ru_open(OWN_JOB, number(1 + 2 * api, 1));
	scene.attached->options.qpn = number(1 + 2 * api, 2);
	scene.sibling = endpoint_sibling(scene.attached);
	scene.stranger = ru_open(OWN_JOB, number(2 + 2 * api, 1));
	return scene;
}

static struct ibv_mr *region_of_class(const struct scene *scene, int class)
{
	struct ibv_mr_init_attr attr = region_attr(memory_new(LENGTH), LENGTH);
	if (class & BY_JOB) {
		attr.comp_mask |= IBV_REG_MR_MASK_JKEY;
		attr.job_key = scene->attached->job_key;
	}
	struct ibv_mr *mr = MUST(ibv_reg_mr_ex(scene->attached->pd, &attr));
	if (class & BY_QP)
		CHECK_OK(ibv_attach_mr(scene->attached->qp, mr));
	return mr;
}

static void check_access(struct endpoint *from, struct endpoint *to, struct request request,
			 uint8_t *region, bool allowed)
{
	bool is_read = request.opcode == IBV_WR_RDMA_READ;
	uint8_t *source = is_read ? region : from->buffer.data;
	uint8_t *destination = is_read ? from->buffer.data : region;
	fill_pattern(source, LENGTH, 1);
	fill_blank(destination, LENGTH);

	COMPLETE(from, &request, allowed ? IBV_WC_SUCCESS : IBV_WC_REM_ACCESS_ERR);
	if (allowed && request.opcode == IBV_WR_RDMA_WRITE_WITH_IMM)
		CHECK_EQ(EXPECT_OK(to->recv_cq).qp_num, to->qp->qp_num);
	if (allowed)
		CHECK_PATTERN(destination, LENGTH, 1);
	else
		CHECK_BLANK(destination, LENGTH);

	struct ibv_wc wc;
	CHECK_EQ(ibv_poll_cq(to->recv_cq, 1, &wc), 0);
	CHECK_STATE(from, IBV_QPS_RTS);
	CHECK_STATE(to, IBV_QPS_RTS);
}

static void check_region(const struct scene *scene, struct ibv_mr *mr, int class)
{
	struct endpoint *targets[] = { scene->attached, scene->sibling, scene->stranger };
	FOR_EACH(target, targets) {
		endpoint_connect(scene->initiator, endpoint_address(*target));
		for (int own_job = 0; own_job < 2; own_job++) {
			bool job_passes = own_job || !(scene->relative || class & BY_JOB);
			bool qp_passes = class & BY_QP ? *target == scene->attached :
							 *target != scene->stranger;
			FOR_EACH(opcode, RDMA_OPCODES) {
				note("class %d, %s job, target %td, %s", class,
				     own_job ? "own" : "other", target - targets,
				     opcode_name(*opcode));
				struct request request = request_to(scene->initiator, *opcode,
								    LENGTH, mr);
				request.jkey = own_job ? scene->own_jkey : scene->other_jkey;
				check_access(scene->initiator, *target, request, mr->addr,
					     job_passes && qp_passes);
			}
		}
	}
}

static void check_table(bool relative)
{
	FOR_EACH(api, APIS) {
		struct scene scene = scene_new(relative, *api);
		for (int class = 0; class < CLASSES; class ++) {
			struct ibv_mr *mr = region_of_class(&scene, class);
			check_region(&scene, mr, class);
			/* Detaching widens access. */
			if (class & BY_QP) {
				CHECK_OK(ibv_detach_mr(scene.attached->qp, mr));
				check_region(&scene, mr, class & ~BY_QP);
			}
		}
		EXPECT_NO_EVENT(scene.attached->context);
	}
}

TEST(through_absolute_queue_pairs)
{
	check_table(false);
}

TEST(through_relative_queue_pairs)
{
	check_table(true);
}

TEST(sends_need_the_job_of_a_relative_queue_pair)
{
	struct scene scenes[] = { scene_new(true, POST_SEND), scene_new(false, BUILDERS) };
	FOR_EACH(scene, scenes) {
		struct pair pair = pair_connect(scene->initiator, scene->attached);
		struct request request = request_new(pair.a, IBV_WR_SEND, LENGTH);
		request.jkey = scene->other_jkey;
		fill_pattern(pair.a->buffer.data, LENGTH, 1);
		post_recv(pair.b);
		if (scene->relative) {
			COMPLETE(pair.a, &request, IBV_WC_REM_ACCESS_ERR);
			CHECK_BLANK(pair.b->buffer.data, LENGTH);
			request.jkey = scene->own_jkey;
		}
		COMPLETE(pair.a, &request, IBV_WC_SUCCESS);
		EXPECT_OK(pair.b->recv_cq);
		CHECK_PATTERN(pair.b->buffer.data, LENGTH, 1);
	}
}

TEST(key_range_and_rights)
{
	struct pair pair = pair_of(IBV_QPT_RU);
	struct buffer region = buffer_new(pair.b->pd, LENGTH, FULL_ACCESS);
	FOR_EACH(opcode, RDMA_OPCODES) {
		int right = *opcode == IBV_WR_RDMA_READ ? IBV_ACCESS_REMOTE_READ :
							  IBV_ACCESS_REMOTE_WRITE;
		struct request good = request_to(pair.a, *opcode, LENGTH, region.mr);
		struct request bad[] = { good, good, good, good, good, good };
		bad[0].rkey ^= 1;
		bad[1].rkey ^= UINT64_C(1) << 40;
		bad[2].remote_addr--;
		/* Only the last packet is out of range, and even so the first writes nothing. */
		bad[3].remote_addr++;
		bad[4].remote_addr = UINT64_MAX - 7;
		bad[5].rkey =
			MUST(ibv_reg_mr(pair.b->pd, region.data, LENGTH, FULL_ACCESS & ~right))
				->rkey64;
		FOR_EACH(request, bad) {
			note("%s %td", opcode_name(*opcode), request - bad);
			check_access(pair.a, pair.b, *request, region.data, false);
		}
		check_access(pair.a, pair.b, good, region.data, true);
	}
}

TEST(refusals_do_not_disturb_the_requests_around_them)
{
	enum { REQUESTS = 20 };
	struct pair pair = pair_of(IBV_QPT_RU);
	for (int i = 0; i < REQUESTS; i++) {
		struct request request = request_new(pair.a, IBV_WR_RDMA_WRITE, LENGTH);
		request.wr_id = i;
		request.sge[0].addr += i * LENGTH;
		request.remote_addr += i * LENGTH;
		request.rkey ^= i % 2;
		fill_pattern(pair.a->buffer.data + i * LENGTH, LENGTH, i);
		post(pair.a, &request);
	}
	for (int i = 0; i < REQUESTS; i++) {
		struct ibv_wc wc = next_completion(pair.a->send_cq);
		CHECK_EQ(wc.status, wc.wr_id % 2 ? IBV_WC_REM_ACCESS_ERR : IBV_WC_SUCCESS);
	}
	for (int i = 0; i < REQUESTS; i += 2) {
		CHECK_PATTERN(pair.b->buffer.data + i * LENGTH, LENGTH, i);
		CHECK_BLANK(pair.b->buffer.data + (i + 1) * LENGTH, LENGTH);
	}
}
