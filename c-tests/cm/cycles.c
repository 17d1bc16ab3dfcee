/* Many connections, one after another and all at once. */
#include <dirent.h>
#include <malloc.h>
#include <unistd.h>

#include "ids.h"

enum { CYCLES = 10000, WARM_UP = 2000, CROWD = 500 };
/* Room for a link's spare send buffers, and less than the smallest block lost in each cycle. */
enum { SLACK_BYTES = 200 * KIB };
/* Each cycle waits for the scheduler a dozen times, which adds up on a busy machine. */
enum { LIMIT_SECONDS = 300 };

struct usage {
	int descriptors, threads;
	size_t heap;
};

static int count_entries(const char *path)
{
	DIR *folder = MUST(opendir(path));
	int count = 0;
	while (readdir(folder))
		count++;
	CHECK_OK(closedir(folder));
	return count;
}

/* Call it in each cycle, at the same point. */
static void check_flat(int cycle)
{
	static struct usage warm;
	if (cycle != WARM_UP && cycle != CYCLES - 1)
		return;
	struct mallinfo2 heap = mallinfo2();
	struct usage now = { count_entries("/proc/self/fd"), count_entries("/proc/self/task"),
			     heap.uordblks + heap.hblkhd };
	if (cycle == WARM_UP)
		warm = now;
	note("the heap went from %zu to %zu bytes", warm.heap, now.heap);
	CHECK_EQ(now.descriptors, warm.descriptors);
	CHECK_EQ(now.threads, warm.threads);
	CHECK(now.heap < warm.heap + SLACK_BYTES);
}

struct target {
	uint64_t address;
	uint32_t rkey;
};

static void serve_cycles(struct rdma_cm_id *listener, int channel)
{
	static int written = -1;
	struct ibv_mr *mr = MUST(rdma_reg_write(listener, &written, sizeof(written)));
	struct target target = { (uintptr_t)&written, mr->rkey };
	TELL(channel, target);
	alarm(LIMIT_SECONDS);
	for (int cycle = 0; cycle < CYCLES; cycle++) {
		struct rdma_cm_id *id = accept_next(listener);
		check_flat(cycle);
		tell_done(channel);
		AWAIT(id, DISCONNECTED);
		CHECK_EQ(written, cycle);
		rdma_destroy_ep(id);
	}
}

TEST(ten_thousand_leave_nothing_behind)
{
	struct child server;
	struct target target;
	int port = server_start(&server, serve_cycles);
	HEAR(server.channel, target);
	alarm(LIMIT_SECONDS);
	for (int cycle = 0; cycle < CYCLES; cycle++) {
		struct rdma_cm_id *id = connect_to(our_address(), port);
		struct rdma_event_channel *channel = id->channel;
		struct ibv_mr *mr = MUST(rdma_reg_msgs(id, &cycle, sizeof(cycle)));
		struct ibv_wc wc;
		CHECK_OK(rdma_post_write(id, NULL, &cycle, sizeof(cycle), mr, 0, target.address,
					 target.rkey));
		CHECK(rdma_get_send_comp(id, &wc) == 1 && wc.status == IBV_WC_SUCCESS);
		check_flat(cycle);
		hear_done(server.channel);
		CHECK_OK(rdma_disconnect(id));
		AWAIT(id, DISCONNECTED);
		CHECK_OK(rdma_dereg_mr(mr));
		rdma_destroy_ep(id);
		rdma_destroy_event_channel(channel);
	}
	child_join(server);
}

/* The queue pair numbers are made up, since nothing is sent. */
static void serve_crowd(struct rdma_cm_id *listener, int channel)
{
	static struct rdma_cm_id *ids[CROWD];
	FOR_EACH(id, ids)
		*id = AWAIT(listener, CONNECT_REQUEST).is.id;
	FOR_EACH(id, ids)
		CHECK_OK(rdma_accept(*id, &(struct rdma_conn_param){ .qp_num = 2 + (id - ids) }));
	FOR_EACH(id, ids)
		AWAIT(listener, ESTABLISHED);
	tell_done(channel);
}

TEST(a_crowd_costs_no_descriptors)
{
	static struct rdma_cm_id *ids[CROWD];
	struct child server;
	int port = server_start(&server, serve_crowd);
	struct rdma_event_channel *channel = MUST(rdma_create_event_channel());
	FOR_EACH(id, ids) {
		CHECK_OK(rdma_create_id(channel, id, NULL, RDMA_PS_TCP));
		resolve(*id, our_address(), port);
	}
	FOR_EACH(id, ids)
		CHECK_OK(rdma_connect(*id, &(struct rdma_conn_param){ .qp_num = 2 + (id - ids) }));
	CHECK(count_entries("/proc/self/fd") < CROWD / 5);
	FOR_EACH(id, ids)
		CHECK_OK(rdma_establish(AWAIT(*id, CONNECT_RESPONSE).is.id));
	hear_done(server.channel);
	FOR_EACH(id, ids)
		AWAIT(*id, DISCONNECTED);
	child_join(server);
}
