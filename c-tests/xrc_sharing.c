/* An XRC domain that several processes share through a file. This process is the sender. */
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "support/outside.h"
#include "support/stress.h"

enum { LENGTH = 3000, CELL = 96 * KIB, CELLS = 8 };

/* What a member can be told to do. Each has one argument and one answer. */
enum command { CONNECT, OPEN, DESTROY, STATE, SET_STATE, POST, RECEIVE, EVENT, FAIL, EXIT };

struct member {
	struct child child;
	struct address address;
};

static struct endpoint *endpoint_in(int domain)
{
	struct options options = default_options(IBV_QPT_XRC_SEND);
	options.xrcd_fd = domain;
	options.buffer_size = CELLS * CELL;
	options.attr.timeout = 13;
	return endpoint_open(&options);
}

static int obey(struct endpoint *self, enum command command, uint32_t argument)
{
	struct ibv_wc wc;
	switch (command) {
	case CONNECT:
		self->peer = endpoint_address(self);
		self->peer.qpn = argument;
		connect_recv_qp(self, self->recv_qp);
		return 0;
	case OPEN:
		self->recv_qp = try_open_qp(self->xrcd, argument);
		return self->recv_qp ? 0 : errno;
	case DESTROY:
		return ibv_destroy_qp(self->recv_qp);
	case STATE:
		return query_qp(self->recv_qp).qp_state;
	case SET_STATE:
		return set_state(self->recv_qp, argument);
	case POST:
		post_recv_at(self, argument, argument % CELLS * CELL, CELL);
		return 0;
	case RECEIVE:
		wc = next_completion(self->recv_cq);
		CHECK_EQ(wc.wr_id, argument);
		if (wc.status == IBV_WC_SUCCESS)
			CHECK_PATTERN(self->buffer.data + argument % CELLS * CELL, wc.byte_len, argument);
		return wc.status == IBV_WC_SUCCESS ? (int)wc.byte_len : -(int)wc.status;
	case EVENT:
		return EXPECT_EVENT(self->context, argument).element.qp != self->recv_qp;
	case FAIL:
		/* This process has no descriptor above them but the device's. */
		closefrom(self->context->async_fd + 1);
		return 0;
	default:
		exit(EXIT_SUCCESS);
	}
}

static void be_member(int channel, int domain)
{
	hear_done(channel);
	struct endpoint *self = endpoint_in(domain);
	struct address address = endpoint_address(self);
	TELL(channel, address);
	for (uint32_t order[2]; read(channel, order, sizeof(order)) == sizeof(order);) {
		int answer = obey(self, order[0], order[1]);
		TELL(channel, answer);
	}
}

static int ask(struct member *member, enum command command, uint32_t argument)
{
	uint32_t order[] = { command, argument };
	int answer = 0;
	TELL(member->child.channel, order);
	if (command == EXIT)
		child_join(member->child);
	else
		HEAR(member->child.channel, answer);
	return answer;
}

static void wake(struct member *member)
{
	tell_done(member->child.channel);
	HEAR(member->child.channel, member->address);
}

/* The first member creates the receive QP. The last is of another domain, and the spare one of the
 * same, but has not opened the device. */
static struct {
	struct member members[4], spare;
	struct endpoint *sender;
	uint32_t qpn, next_id;
} the;

static struct member *const creator = &the.members[0], *const second = &the.members[1],
		     *const third = &the.members[2], *const stranger = &the.members[3];

static void begin(void)
{
	use_setting("LOG", "off");
	int domain = memfd_create("domain", 0);
	FOR_EACH(member, the.members)
		member->child = child_start(be_member, member == stranger ? -1 : domain);
	the.spare.child = child_start(be_member, domain);
	the.sender = endpoint_in(-1);
	FOR_EACH(member, the.members)
		wake(member);
	the.qpn = creator->address.recv_qpn;
	CHECK_OK(ask(creator, CONNECT, the.sender->qp->qp_num));
	endpoint_connect(the.sender, creator->address);
}

static void end(void)
{
	FOR_EACH(member, the.members) {
		if (member->child.pid)
			child_kill(member->child);
	}
	child_kill(the.spare.child);
}

static void kill_member(struct member *member)
{
	child_kill(member->child);
	member->child.pid = 0;
}

static void post_to(struct member *member, enum ibv_wr_opcode opcode, uint32_t id, size_t length)
{
	the.sender->peer = member->address;
	struct request request = request_new(the.sender, opcode, length);
	request.sge[0].addr += id % CELLS * CELL;
	request.remote_addr += id % CELLS * CELL;
	if (opcode != IBV_WR_RDMA_READ)
		fill_pattern((uint8_t *)request.sge[0].addr, length, id);
	post(the.sender, &request);
}

static void check_reaches(struct member *member)
{
	uint32_t id = ++the.next_id;
	CHECK_OK(ask(member, POST, id));
	post_to(member, IBV_WR_SEND, id, LENGTH);
	EXPECT_OK(the.sender->send_cq);
	CHECK_EQ(ask(member, RECEIVE, id), LENGTH);
}

static void check_send_fails(struct member *member, enum ibv_wc_status status)
{
	post_to(member, IBV_WR_SEND, 0, LENGTH);
	EXPECT(the.sender->send_cq, status);
}

TEST(each_message_reaches_the_process_of_its_srq)
{
	unsigned int seed = choose_seed();
	begin();
	for (uint32_t first = 0; first < 20 * CELLS; first += CELLS) {
		struct member *targets[CELLS];
		size_t lengths[CELLS];
		for (int i = 0; i < CELLS; i++) {
			targets[i] = &the.members[rand_r(&seed) % 3];
			lengths[i] = 1 + rand_r(&seed) % (rand_r(&seed) % 2 ? CELL : 300);
			CHECK_OK(ask(targets[i], POST, first + i));
		}
		for (int i = 0; i < CELLS; i++)
			post_to(targets[i], IBV_WR_SEND, first + i, lengths[i]);
		for (int i = 0; i < CELLS; i++) {
			EXPECT_OK(the.sender->send_cq);
			CHECK_EQ(ask(targets[i], RECEIVE, first + i), lengths[i]);
		}

		fill_blank(the.sender->buffer.data, CELLS * CELL);
		for (int i = 0; i < CELLS; i++)
			post_to(targets[i], IBV_WR_RDMA_READ, first + i, lengths[i]);
		for (int i = 0; i < CELLS; i++) {
			EXPECT_OK(the.sender->send_cq);
			CHECK_PATTERN(the.sender->buffer.data + i * CELL, lengths[i], first + i);
		}
	}
	end();
}

static void outlive_creator(void (*leave)(struct member *))
{
	begin();
	CHECK_OK(ask(second, OPEN, the.qpn));
	check_reaches(third);
	leave(creator);
	check_reaches(third);
	check_reaches(second);

	/* It is still there to be opened. */
	CHECK_OK(ask(third, OPEN, the.qpn));
	leave(second);
	check_reaches(third);
	end();
}

static void destroy_qp(struct member *member)
{
	CHECK_OK(ask(member, DESTROY, 0));
}

static void exit_member(struct member *member)
{
	ask(member, EXIT, 0);
	member->child.pid = 0;
}

TEST(a_receive_qp_outlives_its_creators_handle)
{
	outlive_creator(destroy_qp);
}

TEST(and_its_creators_exit)
{
	outlive_creator(exit_member);
}

TEST(and_its_creators_death)
{
	outlive_creator(kill_member);
}

static void fail_device(struct member *member)
{
	CHECK_OK(ask(member, FAIL, 0));
	CHECK_SOON(ask(member, STATE, 0), IBV_QPS_ERR);
	CHECK_OK(ask(member, SET_STATE, IBV_QPS_RESET));
	CHECK_OK(ask(member, DESTROY, 0));
}

TEST(and_the_failure_of_its_creators_device)
{
	outlive_creator(fail_device);
}

static void end_with_last_user(void (*leave)(struct member *))
{
	begin();
	check_reaches(second);
	leave(creator);
	/* It may get the creator's slot, and must not be taken for it. */
	wake(&the.spare);
	CHECK_OK(ask(second, POST, 0));
	check_send_fails(second, IBV_WC_RETRY_EXC_ERR);
	CHECK_EQ(ask(third, OPEN, the.qpn), EINVAL);
	CHECK_EQ(ask(&the.spare, OPEN, the.qpn), EINVAL);
	end();
}

TEST(it_ends_when_its_last_user_lets_go)
{
	end_with_last_user(destroy_qp);
}

TEST(or_exits)
{
	end_with_last_user(exit_member);
}

TEST(or_is_killed)
{
	end_with_last_user(kill_member);
}

TEST(or_its_device_fails)
{
	end_with_last_user(fail_device);
}

TEST(at_once)
{
	begin();
	check_reaches(second);
	CHECK_OK(ask(second, POST, 0));
	kill_member(creator);
	check_send_fails(second, IBV_WC_RETRY_EXC_ERR);
	end();
}

TEST(any_user_can_change_it_and_all_hear_of_that)
{
	begin();
	CHECK_OK(ask(second, OPEN, the.qpn));
	CHECK_EQ(ask(second, STATE, 0), IBV_QPS_RTR);
	check_reaches(third);
	CHECK_OK(ask(second, SET_STATE, IBV_QPS_ERR));
	for (struct member *user = creator; user <= second; user++) {
		CHECK_EQ(ask(user, STATE, 0), IBV_QPS_ERR);
		CHECK_OK(ask(user, EVENT, IBV_EVENT_COMM_EST));
		CHECK_OK(ask(user, EVENT, IBV_EVENT_QP_LAST_WQE_REACHED));
	}
	CHECK_OK(ask(third, POST, 0));
	check_send_fails(third, IBV_WC_RETRY_EXC_ERR);

	CHECK_OK(ask(creator, SET_STATE, IBV_QPS_RESET));
	CHECK_OK(ask(second, CONNECT, the.sender->qp->qp_num));
	CHECK_OK(set_state(the.sender->qp, IBV_QPS_RESET));
	the.sender->peer = creator->address;
	advance_to(the.sender, IBV_QPS_RTS);
	post_to(third, IBV_WR_SEND, 0, LENGTH);
	EXPECT_OK(the.sender->send_cq);
	CHECK_EQ(ask(third, RECEIVE, 0), LENGTH);
	end();
}

static void check_refused(struct member *member)
{
	check_send_fails(member, IBV_WC_REM_INV_RD_REQ_ERR);
	CHECK_OK(ask(creator, EVENT, IBV_EVENT_COMM_EST));
	CHECK_OK(ask(creator, EVENT, IBV_EVENT_QP_ACCESS_ERR));
	CHECK_EQ(ask(creator, STATE, 0), IBV_QPS_ERR);
	end();
}

TEST(a_process_of_another_domain_is_refused)
{
	begin();
	CHECK_EQ(ask(stranger, OPEN, the.qpn), EINVAL);
	CHECK_OK(ask(stranger, POST, 0));
	check_refused(stranger);
}

TEST(so_is_the_srq_of_a_process_that_was_killed)
{
	begin();
	check_reaches(second);
	kill_member(second);
	check_refused(second);
}

TEST(stopped_members_hold_up_no_other)
{
	begin();
	child_stop(creator->child);
	child_stop(second->child);
	wake(&the.spare);
	CHECK_OK(ask(&the.spare, OPEN, the.qpn));
	check_reaches(&the.spare);
	check_reaches(third);
	end();
}

TEST(unless_all_are_stopped)
{
	use_setting("PEER_TIMEOUT", "1");
	int domain = memfd_create("domain", 0);
	creator->child = child_start(be_member, domain);
	wake(creator);
	child_stop(creator->child);
	struct ibv_context *context = device_open(0);
	record_messages();
	CHECK_REFUSED(try_open_xrcd(context, domain, 0), ETIMEDOUT);
	EXPECT_MESSAGE("another process that uses XRC on * has been stopped for 1s");
	child_continue(creator->child);
	MUST(try_open_qp(MUST(try_open_xrcd(context, domain, 0)), creator->address.recv_qpn));
	kill_member(creator);
}

static void create_and_be_killed(int channel, int domain)
{
	hear_done(channel);
	struct ibv_xrcd *xrcd = MUST(try_open_xrcd(device_open(0), domain, O_CREAT));
	for (int i = 0; i < 10000; i++)
		MUST(try_create_recv_qp(xrcd));
	tell_done(channel);
	pause();
}

TEST(the_qps_of_the_killed_make_room)
{
	struct child child = child_start(create_and_be_killed, -1);
	struct endpoint *self = endpoint_in(-1);
	tell_done(child.channel);
	hear_done(child.channel);
	child_kill(child);
	for (int i = 0; i < 10000; i++)
		MUST(try_create_recv_qp(self->xrcd));
	transfer(pair_connect(self, endpoint_in(-1)), IBV_WR_SEND, LENGTH);
}

static void write_through_new_qps(int channel, int domain)
{
	struct address target;
	HEAR(channel, target);
	struct endpoint *first = endpoint_in(domain);
	for (int i = 0; i < 100; i++) {
		struct endpoint *self = endpoint_sibling(first);
		target.qpn = self->qp->qp_num;
		target.recv_qpn = self->recv_qp->qp_num;
		endpoint_connect(self, target);
		COMPLETE_NEW(self, IBV_WR_RDMA_WRITE, 8, IBV_WC_SUCCESS);
	}
}

TEST(an_srqs_process_forgets_the_qps_of_those_that_have_exited)
{
	struct child creators[12];
	int domain = memfd_create("domain", 0);
	FOR_EACH(child, creators)
		*child = child_start(write_through_new_qps, domain);
	struct address address = endpoint_address(endpoint_in(domain));
	int64_t warm = 0;
	FOR_EACH(child, creators) {
		if (child == creators + 6)
			warm = heap_bytes();
		TELL(child->channel, address);
		child_join(*child);
	}
	/* A QP takes 6 KiB. */
	CHECK(heap_bytes() - warm < MIB);
}
