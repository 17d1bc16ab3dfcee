/* Turns a request into the work request or the builder calls that its queue pair type needs. */
#include <arpa/inet.h>

#include "work.h"

const enum ibv_wr_opcode DATA_OPCODES[] = {
	IBV_WR_SEND,	  IBV_WR_SEND_WITH_IMM, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_WRITE_WITH_IMM,
	IBV_WR_RDMA_READ,
};
const enum ibv_wr_opcode RDMA_OPCODES[] = {
	IBV_WR_RDMA_WRITE,
	IBV_WR_RDMA_WRITE_WITH_IMM,
	IBV_WR_RDMA_READ,
};

bool is_send(enum ibv_wr_opcode opcode)
{
	return opcode == IBV_WR_SEND || opcode == IBV_WR_SEND_WITH_IMM;
}

static bool is_atomic(enum ibv_wr_opcode opcode)
{
	return opcode == IBV_WR_ATOMIC_CMP_AND_SWP || opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
}

bool supports(enum ibv_qp_type type, enum ibv_wr_opcode opcode)
{
	if (is_send(opcode) || is_like_rc(type))
		return true;
	if (opcode == IBV_WR_RDMA_WRITE || opcode == IBV_WR_RDMA_WRITE_WITH_IMM)
		return type != IBV_QPT_UD;
	return opcode == IBV_WR_RDMA_READ && type == IBV_QPT_RU;
}

const char *opcode_name(enum ibv_wr_opcode opcode)
{
	static const char *const names[] = {
		[IBV_WR_RDMA_WRITE] = "write",
		[IBV_WR_RDMA_WRITE_WITH_IMM] = "write with immediate",
		[IBV_WR_SEND] = "send",
		[IBV_WR_SEND_WITH_IMM] = "send with immediate",
		[IBV_WR_RDMA_READ] = "read",
		[IBV_WR_ATOMIC_CMP_AND_SWP] = "compare and swap",
		[IBV_WR_ATOMIC_FETCH_AND_ADD] = "fetch and add",
	};
	return opcode < COUNT(names) ? names[opcode] : "other opcode";
}

struct request request_new(const struct endpoint *from, enum ibv_wr_opcode opcode, size_t length)
{
	return (struct request){
		.opcode = opcode,
		.wr_id = SEND_ID,
		.flags = IBV_SEND_SIGNALED,
		.sge = { buffer_sge(&from->buffer, 0, length) },
		/* An SGE of length 0 stands for 2 GiB on some devices. */
		.num_sge = length > 0,
		.remote_addr = from->peer.buffer,
		.rkey = from->peer.rkey,
		.srqn = from->peer.srqn,
		.qkey = QKEY,
		.ah = from->ah,
		.jkey = from->job_key ? from->job_key->jkey : 0,
	};
}

struct request request_to(const struct endpoint *from, enum ibv_wr_opcode opcode, size_t length,
			  const struct ibv_mr *target)
{
	struct request request = request_new(from, opcode, length);
	request.remote_addr = (uintptr_t)target->addr;
	request.rkey = remote_key(from->options.type, target);
	return request;
}

struct ibv_send_wr to_send_wr(const struct endpoint *from, const struct request *request)
{
	struct ibv_send_wr wr = {
		.wr_id = request->wr_id,
		.opcode = request->opcode,
		.send_flags = request->flags,
		.sg_list = (struct ibv_sge *)request->sge,
		.num_sge = request->num_sge,
		.imm_data = htonl(IMMEDIATE),
		.qp_type.xrc.remote_srqn = request->srqn,
	};
	if (request->opcode == IBV_WR_SEND_WITH_INV || request->opcode == IBV_WR_LOCAL_INV)
		wr.invalidate_rkey = request->rkey;

	if (from->options.type == IBV_QPT_UD) {
		wr.wr.ud.ah = request->ah;
		wr.wr.ud.remote_qpn = from->peer.qpn;
		wr.wr.ud.remote_qkey = request->qkey;
	} else if (from->options.type == IBV_QPT_RU && is_send(request->opcode)) {
		wr.wr.ru.ah = ibv_ah_to_ah_ex(request->ah);
		wr.wr.ru.addr_idx = request->addr_idx;
		wr.wr.ru.jkey = request->jkey;
	} else if (from->options.type == IBV_QPT_RU) {
		wr.wr.ru_rdma.ah = ibv_ah_to_ah_ex(request->ah);
		wr.wr.ru_rdma.addr_idx = request->addr_idx;
		wr.wr.ru_rdma.jkey = request->jkey;
		wr.wr.ru_rdma.remote_addr = request->remote_addr;
		wr.wr.ru_rdma.rkey64 = request->rkey;
	} else if (is_atomic(request->opcode)) {
		wr.wr.atomic.remote_addr = request->remote_addr;
		wr.wr.atomic.rkey = request->rkey;
		wr.wr.atomic.compare_add = request->compare_add;
		wr.wr.atomic.swap = request->swap;
	} else {
		wr.wr.rdma.remote_addr = request->remote_addr;
		wr.wr.rdma.rkey = request->rkey;
	}
	return wr;
}

static void build_operation(struct ibv_qp_ex *qp, const struct request *request)
{
	bool wide = qp->qp_base.qp_type == IBV_QPT_RU;
	uint64_t rkey = request->rkey, addr = request->remote_addr;

	switch (request->opcode) {
	case IBV_WR_SEND:
		ibv_wr_send(qp);
		break;
	case IBV_WR_SEND_WITH_IMM:
		ibv_wr_send_imm(qp, htonl(IMMEDIATE));
		break;
	case IBV_WR_SEND_WITH_INV:
		ibv_wr_send_inv(qp, rkey);
		break;
	case IBV_WR_RDMA_WRITE:
		if (wide)
			ibv_wr_rdma_write64(qp, rkey, addr);
		else
			ibv_wr_rdma_write(qp, rkey, addr);
		break;
	case IBV_WR_RDMA_WRITE_WITH_IMM:
		if (wide)
			ibv_wr_rdma_write64_imm(qp, rkey, addr, htonl(IMMEDIATE));
		else
			ibv_wr_rdma_write_imm(qp, rkey, addr, htonl(IMMEDIATE));
		break;
	case IBV_WR_RDMA_READ:
		if (wide)
			ibv_wr_rdma_read64(qp, rkey, addr);
		else
			ibv_wr_rdma_read(qp, rkey, addr);
		break;
	case IBV_WR_ATOMIC_CMP_AND_SWP:
		ibv_wr_atomic_cmp_swp(qp, rkey, addr, request->compare_add, request->swap);
		break;
	case IBV_WR_ATOMIC_FETCH_AND_ADD:
		ibv_wr_atomic_fetch_add(qp, rkey, addr, request->compare_add);
		break;
	case IBV_WR_LOCAL_INV:
		ibv_wr_local_inv(qp, rkey);
		break;
	default:
		FAIL("no builder for opcode %d", request->opcode);
	}
}

static void build_data(struct ibv_qp_ex *qp, const struct request *request)
{
	const struct ibv_sge *sge = request->sge;
	struct ibv_data_buf pieces[MAX_SGE];
	for (int i = 0; i < request->num_sge; i++)
		pieces[i] = (struct ibv_data_buf){ (void *)(uintptr_t)sge[i].addr, sge[i].length };

	bool is_inline = request->flags & IBV_SEND_INLINE;
	if (is_inline && request->num_sge == 1)
		ibv_wr_set_inline_data(qp, pieces[0].addr, pieces[0].length);
	else if (is_inline)
		ibv_wr_set_inline_data_list(qp, request->num_sge, pieces);
	else if (request->num_sge == 1)
		ibv_wr_set_sge(qp, sge->lkey, sge->addr, sge->length);
	else
		ibv_wr_set_sge_list(qp, request->num_sge, sge);
}

void build(struct endpoint *from, const struct request *request)
{
	struct ibv_qp_ex *qp = MUST(ibv_qp_to_qp_ex(from->qp));
	qp->wr_id = request->wr_id;
	qp->wr_flags = request->flags & ~IBV_SEND_INLINE;
	build_operation(qp, request);
	if (request->opcode != IBV_WR_LOCAL_INV)
		build_data(qp, request);

	if (from->xrcd)
		ibv_wr_set_xrc_srqn(qp, request->srqn);
	if (from->options.type == IBV_QPT_UD)
		ibv_wr_set_ud_addr(qp, request->ah, from->peer.qpn, request->qkey);
	if (from->options.type == IBV_QPT_RU) {
		ibv_wr_set_ru_addr(qp, ibv_ah_to_ah_ex(request->ah), request->addr_idx);
		ibv_wr_set_job_key(qp, request->jkey);
	}
}

int try_post(struct endpoint *from, const struct request *request)
{
	if (from->options.api == BUILDERS) {
		struct ibv_qp_ex *qp = MUST(ibv_qp_to_qp_ex(from->qp));
		ibv_wr_start(qp);
		build(from, request);
		return ibv_wr_complete(qp);
	}
	struct ibv_send_wr wr = to_send_wr(from, request), *bad = NULL;
	int error = ibv_post_send(from->qp, &wr, &bad);
	CHECK(!error || bad == &wr);
	return error;
}

void post(struct endpoint *from, const struct request *request)
{
	CHECK_OK(try_post(from, request));
}

void post_new(struct endpoint *from, enum ibv_wr_opcode opcode, size_t length)
{
	struct request request = request_new(from, opcode, length);
	post(from, &request);
}

int try_post_recv(struct endpoint *to, uint64_t wr_id, struct ibv_sge *sge, int num_sge)
{
	struct ibv_recv_wr wr = { .wr_id = wr_id, .sg_list = sge, .num_sge = num_sge }, *bad = NULL;
	int error = to->srq ? ibv_post_srq_recv(to->srq, &wr, &bad) :
			      ibv_post_recv(to->qp, &wr, &bad);
	CHECK(!error || bad == &wr);
	return error;
}

void post_recv_at(struct endpoint *to, uint64_t wr_id, size_t offset, size_t length)
{
	struct ibv_sge sge = buffer_sge(&to->buffer, offset, length);
	CHECK_OK(try_post_recv(to, wr_id, &sge, length > 0));
}

void post_recv(struct endpoint *to)
{
	post_recv_at(to, RECV_ID, 0, to->buffer.length);
}

size_t payload_offset(const struct endpoint *to)
{
	return to->options.type == IBV_QPT_UD ? GRH_SIZE : 0;
}
