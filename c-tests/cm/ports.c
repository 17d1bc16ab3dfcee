/* Ports, as several processes on one address share them. */
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include "../support/outside.h"
#include "ids.h"

/* Far more than a process's even share of the ephemeral ports, and together two thirds of them. */
enum { PROCESSES = 3, PORTS_EACH = 6000, SHARED_PORT = 7000 };

static void take_source_ports(int channel, int unused)
{
	(void)unused;
	static uint16_t ports[PORTS_EACH];
	struct rdma_event_channel *events = MUST(rdma_create_event_channel());
	union ip to = ip_of(our_address(), SHARED_PORT);
	FOR_EACH(port, ports) {
		struct rdma_cm_id *id;
		CHECK_OK(rdma_create_id(events, &id, NULL, RDMA_PS_TCP));
		CHECK_OK(rdma_resolve_addr(id, NULL, &to.any, PATIENCE_MS));
		AWAIT(id, ADDR_RESOLVED);
		*port = port_of(id);
	}
	TELL(channel, ports);
	hear_done(channel);
}

TEST(no_two_connections_have_one_source_port)
{
	static bool is_taken[1 << 16];
	static uint16_t ports[PORTS_EACH];
	struct child children[PROCESSES];
	FOR_EACH(child, children)
		*child = child_start(take_source_ports, 0);
	FOR_EACH(child, children) {
		HEAR(child->channel, ports);
		FOR_EACH(port, ports) {
			CHECK(!is_taken[*port]);
			is_taken[*port] = true;
		}
	}
	CHECK_FAILS(try_bind(id_new(RDMA_PS_TCP), our_address(), ports[0]), EADDRINUSE);
	CHECK_OK(try_bind(id_new(RDMA_PS_UDP), our_address(), ports[0]));
	CHECK(!is_taken[port_of(listener_new(RDMA_PS_TCP, our_address(), 0))]);
	FOR_EACH(child, children)
		child_kill(*child);
	CHECK_OK(try_bind(id_new(RDMA_PS_TCP), our_address(), ports[0]));
}

static struct rdma_cm_id *bind_reusable(void)
{
	struct rdma_cm_id *id = id_new(RDMA_PS_TCP);
	CHECK_OK(rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_REUSEADDR, &(int){ 1 },
				 sizeof(int)));
	CHECK_OK(try_bind(id, our_address(), SHARED_PORT));
	return id;
}

static void hold_reusable(int channel, int unused)
{
	(void)unused;
	bind_reusable();
	tell_done(channel);
	hear_done(channel);
}

TEST(a_reusable_port_is_shared_with_its_like_alone)
{
	struct child other = child_start(hold_reusable, 0);
	hear_done(other.channel);
	CHECK_FAILS(try_bind(id_new(RDMA_PS_TCP), our_address(), SHARED_PORT), EADDRINUSE);
	struct rdma_cm_id *id = bind_reusable();
	CHECK_FAILS(rdma_listen(id, 1), EADDRINUSE);
	child_kill(other);
	CHECK_OK(rdma_listen(id, 1));
}

enum { RACES = 200 };

static pthread_barrier_t *start;

static void race_to_bind(int channel, int unused)
{
	(void)unused;
	bool has_won[RACES];
	listener_new(RDMA_PS_TCP, our_address(), 0);
	for (int race = 0; race < RACES; race++) {
		struct rdma_cm_id *id = id_new(RDMA_PS_TCP);
		struct rdma_event_channel *events = id->channel;
		pthread_barrier_wait(start);
		has_won[race] = try_bind(id, our_address(), SHARED_PORT + race) == 0;
		pthread_barrier_wait(start);
		CHECK_OK(rdma_destroy_id(id));
		rdma_destroy_event_channel(events);
	}
	TELL(channel, has_won);
}

TEST(one_of_two_that_bind_at_once_gets_the_port)
{
	pthread_barrierattr_t shared;
	bool has_won[2][RACES];
	start = mmap(NULL, sizeof(*start), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1,
		     0);
	CHECK_OK(pthread_barrierattr_init(&shared) ||
		 pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED) ||
		 pthread_barrier_init(start, &shared, 2));
	struct child children[] = { child_start(race_to_bind, 0), child_start(race_to_bind, 0) };
	for (int i = 0; i < 2; i++) {
		HEAR(children[i].channel, has_won[i]);
		child_join(children[i]);
	}
	for (int race = 0; race < RACES; race++)
		CHECK(has_won[0][race] != has_won[1][race]);
}

static struct rdma_cm_id *resolved_new(struct rdma_event_channel *events,
				       enum rdma_port_space space, bool binds)
{
	struct rdma_cm_id *id;
	union ip to = ip_of(our_address(), SHARED_PORT);
	CHECK_OK(rdma_create_id(events, &id, NULL, space));
	if (binds)
		CHECK_OK(try_bind(id, our_address(), 0));
	CHECK_OK(rdma_resolve_addr(id, NULL, &to.any, PATIENCE_MS));
	AWAIT(id, ADDR_RESOLVED);
	return id;
}

/* What could make an id dearer than the last is what the kernel has to search: its descriptors,
 * and the locks that mark its ports. */
static void check_little_to_search(int most_locks)
{
	shell("cd /proc/%d/fdinfo && test $(ls | wc -l) -lt 64 && locks=$(cat * | grep -c ^lock:) &&"
	      "test $locks -le %d",
	      getpid(), most_locks);
}

TEST(twenty_thousand_ids_leave_the_kernel_little_to_search)
{
	struct rdma_event_channel *events = MUST(rdma_create_event_channel());
	for (int i = 0; i < 20000; i++)
		resolved_new(events, i % 2 ? RDMA_PS_TCP : RDMA_PS_UDP, i % 3 == 0);
	check_little_to_search(8);
}

TEST(freed_ports_are_used_again_but_not_at_once)
{
	struct rdma_event_channel *events = MUST(rdma_create_event_channel());
	for (int i = 0; i < 2000; i++) {
		struct rdma_cm_id *brief = resolved_new(events, RDMA_PS_TCP, false);
		int port = port_of(brief);
		CHECK_OK(rdma_destroy_id(brief));
		CHECK(port_of(resolved_new(events, RDMA_PS_TCP, false)) != port);
	}
	check_little_to_search(300);
}
