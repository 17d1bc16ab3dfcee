/* Ports and addresses. The device must have an IPv4 address first, and may have an IPv6 one. */
#include <string.h>

#include "ids.h"

enum { A_PORT = 7471 };

static struct rdma_cm_id *id_with(int option)
{
	struct rdma_cm_id *id = id_new(RDMA_PS_TCP);
	int on = 1;
	CHECK_OK(rdma_set_option(id, RDMA_OPTION_ID, option, &on, sizeof(on)));
	return id;
}

static void hold(struct rdma_cm_id *listener, int channel)
{
	(void)listener;
	tell_done(channel);
	hear_done(channel);
}

TEST(a_port_has_one_holder_until_it_dies)
{
	struct child holder;
	int port = server_start(&holder, hold);
	struct rdma_cm_id *id = id_new(RDMA_PS_TCP);
	CHECK_FAILS(try_bind(id, our_address(), port), EADDRINUSE);
	CHECK_FAILS(try_bind(id, "0.0.0.0", port), EADDRNOTAVAIL);
	CHECK_FAILS(try_bind(id_with(RDMA_OPTION_ID_REUSEADDR), our_address(), port), EADDRINUSE);
	CHECK_OK(try_bind(id_new(RDMA_PS_UDP), our_address(), port));

	child_kill(holder);
	CHECK_OK(try_bind(id, our_address(), port));
	CHECK_FAILS(try_bind(id_new(RDMA_PS_TCP), "::", port), EADDRNOTAVAIL);
	CHECK_OK(rdma_destroy_id(id));
	CHECK_OK(try_bind(id_new(RDMA_PS_TCP), "::", port));
}

static void hold_wildcard(int channel, int port)
{
	CHECK_OK(try_bind(id_new(RDMA_PS_TCP), "0.0.0.0", port));
	hold(NULL, channel);
}

TEST(the_error_says_whether_a_wildcard_is_involved)
{
	struct child holder = child_start(hold_wildcard, A_PORT);
	hear_done(holder.channel);
	struct rdma_cm_id *ours = listener_new(RDMA_PS_TCP, "0.0.0.0", A_PORT + 1);
	for (int port = A_PORT; port <= A_PORT + 1; port++) {
		CHECK_FAILS(try_bind(id_new(RDMA_PS_TCP), "0.0.0.0", port), EADDRNOTAVAIL);
		CHECK_FAILS(try_bind(id_new(RDMA_PS_TCP), our_address(), port), EADDRNOTAVAIL);
	}
	child_kill(holder);
	CHECK_OK(rdma_destroy_id(ours));
	for (int port = A_PORT; port <= A_PORT + 1; port++) {
		CHECK_OK(try_bind(id_new(RDMA_PS_TCP), our_address(), port));
		CHECK_FAILS(try_bind(id_new(RDMA_PS_TCP), our_address(), port), EADDRINUSE);
	}
}

TEST(a_reused_port_cannot_listen)
{
	struct rdma_cm_id *first = id_with(RDMA_OPTION_ID_REUSEADDR);
	struct rdma_cm_id *second = id_with(RDMA_OPTION_ID_REUSEADDR);
	CHECK_OK(try_bind(first, our_address(), A_PORT));
	CHECK_OK(try_bind(second, our_address(), A_PORT));
	CHECK_FAILS(try_bind(id_new(RDMA_PS_TCP), our_address(), A_PORT), EADDRINUSE);
	CHECK_FAILS(rdma_listen(first, 1), EADDRINUSE);
	CHECK_OK(rdma_destroy_id(second));
	CHECK_OK(rdma_listen(first, 1));
	connection_to(first, our_address());
}

TEST(a_wildcard_has_no_device_but_its_requests_do)
{
	struct rdma_cm_id *listener = listener_new(RDMA_PS_TCP, "0.0.0.0", 0);
	CHECK(listener->verbs == NULL && port_of(listener) != 0);
	struct connection ends = connection_to(listener, our_address());
	CHECK_ADDRESS(rdma_get_local_addr(ends.server), our_address(), port_of(listener));
	check_message(ends.client, ends.server);
}

TEST(loopback_means_this_host)
{
	const char *const cases[][2] = { { "127.0.0.1", "127.0.0.1" }, { "0.0.0.0", "127.0.0.1" },
					 { "::1", "::1" },		{ "::", "::1" },
					 { "::", "127.0.0.1" } };
	FOR_EACH(addresses, cases) {
		const char *bound = (*addresses)[0], *asked = (*addresses)[1];
		note("listening on %s for %s", bound, asked);
		struct rdma_cm_id *listener = listener_new(RDMA_PS_TCP, bound, 0);
		bool is_on_loopback = strcmp(our_address(), "127.0.0.1") == 0;
		CHECK(is_on_loopback || listener->verbs == NULL);
		struct connection ends = connection_to(listener, asked);
		CHECK_ADDRESS(rdma_get_peer_addr(ends.server), asked, port_of(ends.client));
		check_message(ends.client, ends.server);
	}
}

TEST(the_two_families_can_share_a_port)
{
	struct rdma_cm_id *v6 = id_with(RDMA_OPTION_ID_AFONLY);
	CHECK_OK(try_bind(v6, "::", A_PORT));
	CHECK_OK(rdma_listen(v6, 1));
	struct rdma_cm_id *v4 = listener_new(RDMA_PS_TCP, "0.0.0.0", A_PORT);
	connection_to(v6, "::1");
	connection_to(v4, "127.0.0.1");
}

/* These two addresses are for documentation, and the test's namespace has no route to them. */
TEST(a_foreign_address_is_neither_bound_nor_resolved)
{
	struct rdma_cm_id *id = id_new(RDMA_PS_TCP);
	CHECK_FAILS(try_bind(id, "198.51.100.1", 0), EADDRNOTAVAIL);
	union ip nowhere = ip_of("198.51.100.2", A_PORT);
	CHECK_FAILS(rdma_resolve_addr(id, NULL, &nowhere.any, PATIENCE_MS), ENETUNREACH);
	AWAIT_NOTHING(id);
	resolve(id, our_address(), A_PORT);
}
