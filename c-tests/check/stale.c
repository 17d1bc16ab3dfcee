/* stale-registration */
#include <malloc.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "findings.h"

enum { LENGTH = 64, SIZE = 256 * KIB };

#define STACKS "*given up at:* give_up *registered at:* registered "

static __attribute__((noinline)) struct ibv_mr *registered(struct endpoint *owner, void *data)
{
	return MUST(ibv_reg_mr(owner->pd, data, SIZE, FULL_ACCESS));
}

/* Other pages come to lie at its address, as when a cache of registrations is fooled. */
static __attribute__((noinline)) void give_up(const struct ibv_mr *mr)
{
	CHECK_OK(munmap(mr->addr, SIZE));
	CHECK(mmap(mr->addr, SIZE, PROT_READ | PROT_WRITE,
		   MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0) == mr->addr);
}

static struct ibv_mr *stale(struct endpoint *owner)
{
	struct ibv_mr *mr = registered(owner, memory_new(SIZE));
	give_up(mr);
	return mr;
}

static struct request request_from(struct pair pair, enum ibv_wr_opcode opcode, struct ibv_mr *mr)
{
	struct request request = request_new(pair.a, opcode, LENGTH);
	request.sge[0] = (struct ibv_sge){ (uintptr_t)mr->addr, LENGTH, mr->lkey };
	return request;
}

TEST(sending_from_it)
{
	struct pair pair = chosen_pair();
	struct ibv_mr *mr = stale(pair.a);
	struct request request = request_from(pair, IBV_WR_SEND, mr);
	post_recv(pair.b);
	COMPLETE(pair.a, &request, IBV_WC_LOC_PROT_ERR);
	expect_finding("stale-registration: " REQUEST ": it uses the 64 bytes at %p, but *munmap*"
		       "used at:* %s " STACKS,
		       OF(pair.a, SEND_ID), mr->addr, __func__);
}

TEST(sending_from_one_that_worked_before)
{
	struct pair pair = chosen_pair();
	struct ibv_mr *mr = registered(pair.a, memory_new(SIZE));
	struct request request = request_from(pair, IBV_WR_SEND, mr);
	for (int i = 0; i < 4; i++) {
		post_recv_at(pair.b, RECV_ID, i * KIB, KIB);
		COMPLETE(pair.a, &request, IBV_WC_SUCCESS);
	}
	give_up(mr);
	COMPLETE(pair.a, &request, IBV_WC_LOC_PROT_ERR);
	expect_finding("stale-registration: " REQUEST STACKS, OF(pair.a, SEND_ID));
}

TEST(reading_into_it)
{
	need(IBV_WR_RDMA_READ);
	struct pair pair = chosen_pair();
	struct request request = request_from(pair, IBV_WR_RDMA_READ, stale(pair.a));
	COMPLETE(pair.a, &request, IBV_WC_LOC_PROT_ERR);
	expect_finding("stale-registration: " REQUEST STACKS, OF(pair.a, SEND_ID));
}

TEST(a_receive_whose_pages_go_while_it_waits)
{
	struct pair pair = chosen_pair();
	struct ibv_mr *mr = registered(pair.b, memory_new(SIZE));
	struct ibv_sge sge = { (uintptr_t)mr->addr, SIZE, mr->lkey };
	CHECK_OK(try_post_recv(pair.b, RECV_ID, &sge, 1));
	give_up(mr);
	post_new(pair.a, IBV_WR_SEND, LENGTH);
	EXPECT(pair.b->recv_cq, IBV_WC_LOC_PROT_ERR);
	expect_finding("stale-registration: " REQUEST ": a message has come*used at:* %s " STACKS,
		       OF(pair.b, RECV_ID), __func__);
}

TEST(a_peer_writes_to_it)
{
	need(IBV_WR_RDMA_WRITE);
	struct pair pair = chosen_pair();
	struct ibv_mr *mr = stale(pair.b);
	struct request request = request_to(pair.a, IBV_WR_RDMA_WRITE, LENGTH, mr);
	if (pair.a->options.type == IBV_QPT_UC) {
		COMPLETE(pair.a, &request, IBV_WC_SUCCESS);
		transfer(pair, IBV_WR_SEND, LENGTH);
	} else {
		COMPLETE(pair.a, &request, IBV_WC_REM_ACCESS_ERR);
	}
	expect_finding("stale-registration: QP %#x: a peer at 127.0.0.1 *%p" STACKS,
		       pair.b->qp->qp_num, mr->addr);
}

TEST(memory_that_free_has_given_back)
{
	struct pair pair = chosen_pair();
	mallopt(M_MMAP_THRESHOLD, SIZE / 2);
	void *data = MUST(malloc(64 * MIB));
	struct request request = request_from(pair, IBV_WR_SEND, registered(pair.a, data));
	int line = __LINE__ + 1;
	free(data);
	COMPLETE(pair.a, &request, IBV_WC_LOC_PROT_ERR);
	expect_finding("stale-registration: *given up at:*stale.c:%d*registered at:", line);
}

TEST(innocent_if_it_is_never_used)
{
	struct pair pair = chosen_pair();
	struct ibv_mr *mr = stale(pair.a);
	transfer(pair, IBV_WR_SEND, LENGTH);
	CHECK_OK(ibv_dereg_mr(mr));
}

TEST(innocent_if_it_is_registered_again)
{
	struct pair pair = chosen_pair();
	struct ibv_mr *mr = registered(pair.a, stale(pair.a)->addr);
	struct request request = request_from(pair, IBV_WR_SEND, mr);
	post_recv(pair.b);
	COMPLETE(pair.a, &request, IBV_WC_SUCCESS);
}

TEST(innocent_if_it_is_on_demand)
{
	struct pair pair = chosen_pair();
	int access = FULL_ACCESS | IBV_ACCESS_ON_DEMAND;
	struct ibv_mr *mr = MUST(ibv_reg_mr(pair.a->pd, memory_new(SIZE), SIZE, access));
	struct request request = request_from(pair, IBV_WR_SEND, mr);
	for (int i = 0; i < 2; i++) {
		post_recv_at(pair.b, RECV_ID, i * KIB, KIB);
		COMPLETE(pair.a, &request, IBV_WC_SUCCESS);
		give_up(mr);
	}
	/* A NIC refuses a hole too, so the completion says all. */
	CHECK_OK(mprotect(mr->addr, SIZE, PROT_NONE));
	COMPLETE(pair.a, &request, IBV_WC_LOC_PROT_ERR);
}

TEST(looking_for_it_faults_no_page_in)
{
	struct endpoint *end = chosen_pair().b;
	uint8_t *data = mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	int access = FULL_ACCESS | IBV_ACCESS_ON_DEMAND;
	end->buffer = (struct buffer){ data, SIZE, MUST(ibv_reg_mr(end->pd, data, SIZE, access)) };
	post_recv(end);
	unsigned char is_resident;
	CHECK_OK(mincore(data, 1, &is_resident));
	CHECK_EQ(is_resident & 1, 0);
}

TEST(innocent_use_of_the_pages_that_are_left)
{
	struct pair pair = chosen_pair();
	struct ibv_mr *mr = registered(pair.a, memory_new(SIZE));
	CHECK_OK(munmap((uint8_t *)mr->addr + SIZE / 2, SIZE / 2));
	struct request request = request_from(pair, IBV_WR_SEND, mr);
	post_recv(pair.b);
	COMPLETE(pair.a, &request, IBV_WC_SUCCESS);
}

TEST(innocent_if_it_goes_between_the_poll_and_the_deregistration)
{
	struct pair pair = chosen_pair();
	struct ibv_mr *mr = registered(pair.a, memory_new(SIZE));
	struct request request = request_from(pair, IBV_WR_SEND, mr);
	post_recv(pair.b);
	COMPLETE(pair.a, &request, IBV_WC_SUCCESS);
	give_up(mr);
	CHECK_OK(ibv_dereg_mr(mr));
}
