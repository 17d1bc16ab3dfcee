/* Posting work in the same way for every queue pair type and both APIs, and awaiting its end. */
#pragma once

#include "endpoint.h"

enum { SEND_ID = 0x5e4d, RECV_ID = 0x4ecf, IMMEDIATE = 0x12345678 };

struct request {
	enum ibv_wr_opcode opcode;
	uint64_t wr_id;
	unsigned int flags;
	struct ibv_sge sge[MAX_SGE];
	int num_sge;
	uint64_t remote_addr;
	uint64_t rkey; /* also the key that an invalidation names */
	uint64_t compare_add, swap;
	/* XRC */
	uint32_t srqn;
	/* UD */
	uint32_t qkey;
	/* RU */
	struct ibv_ah *ah; /* if NULL, addr_idx names the peer */
	unsigned int addr_idx;
	uint32_t jkey;
};

/* The opcodes that move a message, and which of them a queue pair type has. */
extern const enum ibv_wr_opcode DATA_OPCODES[5];
bool supports(enum ibv_qp_type type, enum ibv_wr_opcode opcode);
/* Those that name remote memory, without atomics. */
extern const enum ibv_wr_opcode RDMA_OPCODES[3];
bool is_send(enum ibv_wr_opcode opcode);
const char *opcode_name(enum ibv_wr_opcode opcode);

/* A signalled request between the starts of our buffer and the peer's. Immediate data is IMMEDIATE.
 */
struct request request_new(const struct endpoint *from, enum ibv_wr_opcode opcode, size_t length);

/* The same, aimed at the start of another region of the peer. */
struct request request_to(const struct endpoint *from, enum ibv_wr_opcode opcode, size_t length,
			  const struct ibv_mr *target);

/* Posts through the endpoint's API, and returns what that returns. */
int try_post(struct endpoint *from, const struct request *request);
void post(struct endpoint *from, const struct request *request);
/* Posts request_new(). */
void post_new(struct endpoint *from, enum ibv_wr_opcode opcode, size_t length);
/* The two forms, for cases that post several at once. */
struct ibv_send_wr to_send_wr(const struct endpoint *from, const struct request *request);
void build(struct endpoint *from, const struct request *request);

/* Posts to the SRQ if the endpoint has one. */
int try_post_recv(struct endpoint *to, uint64_t wr_id, struct ibv_sge *sge, int num_sge);
/* Posts part of the endpoint's buffer. */
void post_recv_at(struct endpoint *to, uint64_t wr_id, size_t offset, size_t length);
/* Posts all of it, as RECV_ID. */
void post_recv(struct endpoint *to);
/* Where a message starts in its receive buffer. */
size_t payload_offset(const struct endpoint *to);

/* The next completion, whatever its status. */
struct ibv_wc next_completion(struct ibv_cq *cq);
/* The same without giving up the core, as most programs poll. */
struct ibv_wc next_completion_spinning(struct ibv_cq *cq);
/* The same with a sleep between polls, for a wait of seconds or among many processes. */
struct ibv_wc next_completion_sleeping(struct ibv_cq *cq);
/* Leaves an extended CQ at its next completion, which must be a success. */
struct ibv_cq_ex *start_poll(struct ibv_cq *cq);

/* Awaits the next completion, checks its status and gives it. */
#define EXPECT(cq, status) expect(__FILE__, __LINE__, cq, status)
#define EXPECT_OK(cq) EXPECT(cq, IBV_WC_SUCCESS)
#define EXPECT_NOTHING(cq) expect_nothing(__FILE__, __LINE__, cq)

/* Posts a request, and expects its completion. */
#define COMPLETE(from, request, status) (post(from, request), EXPECT((from)->send_cq, status))
#define COMPLETE_NEW(from, opcode, length, status) \
	(post_new(from, opcode, length), EXPECT((from)->send_cq, status))

/* Awaits the next asynchronous event, checks its type, acknowledges it and gives it. */
#define EXPECT_EVENT(context, type) expect_event(__FILE__, __LINE__, context, type)
#define EXPECT_NO_EVENT(context) CHECK(!is_readable((context)->async_fd, QUIET_MS))
/* Awaits one of any type. */
void skip_event(struct ibv_context *context);

/* Moves `length` bytes between the two buffers, and checks them and every completion. */
void transfer(struct pair pair, enum ibv_wr_opcode opcode, size_t length);
/* The same with more send flags. */
void transfer_with(struct pair pair, enum ibv_wr_opcode opcode, size_t length, unsigned int flags);

/* Returns once the byte, which a peer is going to write, has left its blank value. */
void await_write(const uint8_t *byte);

struct ibv_wc expect(const char *file, int line, struct ibv_cq *cq, enum ibv_wc_status status);
void expect_nothing(const char *file, int line, struct ibv_cq *cq);
struct ibv_async_event expect_event(const char *file, int line, struct ibv_context *context,
				    enum ibv_event_type type);
