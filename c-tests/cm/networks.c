/* Hosts with real networks. Each case makes its namespaces. */
#include <fcntl.h>
#include <net/if.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "../support/far_host.h"
#include "ids.h"

enum { A_PORT = 7471 };

/* A host at the far end of one of our interfaces, which connects to us. */
struct client {
	const char *interface, *address, *server;
};

static const struct client *next_client;

static void be_client(int channel, int unused)
{
	(void)unused;
	const struct client *self = next_client;
	if (!strchr(self->address, ':'))
		shell("ip route add default dev %s-far", self->interface);
	hear_done(channel);
	struct rdma_cm_id *id = connect_to(self->server, A_PORT);
	CHECK_OK(rdma_disconnect(id));
	AWAIT(id, DISCONNECTED);
}

static struct child client_start(const struct client *client)
{
	next_client = client;
	struct child child = far_host_add(client->interface, be_client, 0);
	far_host_release(child, client->interface, client->address);
	return child;
}

/* Lets the client connect, and checks that it has come in by its interface. */
static void serve(struct rdma_cm_id *listener, struct child child, const char *interface)
{
	struct ibv_gid_entry entry;
	tell_done(child.channel);
	struct rdma_cm_id *id = accept_next(listener);
	CHECK_OK(ibv_query_gid_ex(id->verbs, PORT, 0, &entry, 0));
	CHECK_EQ(entry.ndev_ifindex, if_nametoindex(interface));
	AWAIT(id, DISCONNECTED);
	far_host_join(child);
	rdma_destroy_qp(id);
	CHECK_OK(rdma_destroy_id(id));
}

TEST(interfaces_that_share_addresses_each_hear_their_own)
{
	const struct client clients[] = { { "eth_a", "10.0.1.2/24", "10.0.9.1" },
					  { "eth_b", "10.0.2.2/24", "10.0.9.1" },
					  { "eth_c", "fe80::2/64", "fe80::1%eth_c-far" },
					  { "eth_d", "fe80::2/64", "fe80::1%eth_d-far" } };
	struct child children[COUNT(clients)];
	network_enter();
	for (size_t i = 0; i < COUNT(clients); i++) {
		const char *name = clients[i].interface;
		children[i] = client_start(&clients[i]);
		shell("ip address add 10.0.%zu.1/24 dev %s", i + 1, name);
		address_add(name, "10.0.9.1/32");
		address_add(name, "fe80::1/64");
	}
	CHECK_OK(try_bind(id_new(RDMA_PS_TCP), "fe80::1%eth_c", A_PORT + 1));
	CHECK_OK(try_bind(id_new(RDMA_PS_TCP), "fe80::1%eth_d", A_PORT + 1));
	CHECK_FAILS(try_bind(id_new(RDMA_PS_TCP), "fe80::1%eth_d", A_PORT + 1), EADDRINUSE);
	CHECK_FAILS(try_bind(id_new(RDMA_PS_TCP), "fe80::1", A_PORT + 2), EINVAL);

	struct rdma_cm_id *listener = listener_new(RDMA_PS_TCP, "::", A_PORT);
	for (size_t i = COUNT(clients); i-- > 0;) {
		note("over %s", clients[i].interface);
		serve(listener, children[i], clients[i].interface);
	}
}

TEST(a_tentative_address_is_heard_once_it_is_ready)
{
	network_enter();
	struct child client = client_start(&(struct client){ "eth_a", "fd00::2/64", "fd00::1" });
	/* Its check for duplicates takes a minute, until we hurry it. */
	shell("echo 60 >/proc/sys/net/ipv6/conf/eth_a/dad_transmits && ip address add 10.0.0.1/24 dev eth_a &&"
	      "ip address add fd00::1/64 dev eth_a");
	struct rdma_cm_id *listener = listener_new(RDMA_PS_TCP, "::", A_PORT);
	shell("ip address show dev eth_a | grep -q tentative &&"
	      "echo 10 >/proc/sys/net/ipv6/neigh/eth_a/retrans_time_ms");
	shell_until("! ip address show dev eth_a | grep -q tentative");
	serve(listener, client, "eth_a");
}

/* A thread of the device's adds the address to the listeners. Once it has begun, any call waits for it. */
static void await_heard(const char *address)
{
	char command[64];
	snprintf(command, sizeof(command), "grep -q /%s/cm/ /proc/net/unix", address);
	shell_until(command);
	id_new(RDMA_PS_TCP);
}

/* The second interface has no IPv4 address at first, as before DHCP has answered. */
TEST(a_wildcard_hears_at_addresses_that_come_later)
{
	network_enter();
	struct child first = client_start(&(struct client){ "eth_a", "10.0.1.2/24", "10.0.1.9" });
	struct child second = client_start(&(struct client){ "eth_b", "10.0.2.2/24", "10.0.2.1" });
	address_add("eth_a", "10.0.1.1/24");
	address_add("eth_b", "fe80::1/64");
	struct rdma_cm_id *listener = listener_new(RDMA_PS_TCP, "0.0.0.0", A_PORT);

	address_add("eth_a", "10.0.1.9/24");
	address_add("eth_b", "10.0.2.1/24");
	await_heard("10.0.2.1");
	serve(listener, first, "eth_a");
	serve(listener, second, "eth_b");
}

static void enter_with_eth_a(void)
{
	network_enter();
	veth_add("eth_a", 0);
	address_add("eth_a", "10.0.0.1/24");
	await_running("eth_a");
}

TEST(so_do_a_reusable_one_and_one_for_datagrams)
{
	enter_with_eth_a();
	struct rdma_cm_id *reusable = id_new(RDMA_PS_TCP);
	CHECK_OK(rdma_set_option(reusable, RDMA_OPTION_ID, RDMA_OPTION_ID_REUSEADDR, &(int){ 1 },
				 sizeof(int)));
	CHECK_OK(try_bind(reusable, "0.0.0.0", A_PORT));
	CHECK_OK(rdma_listen(reusable, 1));
	struct rdma_cm_id *datagrams = listener_new(RDMA_PS_UDP, "0.0.0.0", 0);

	address_add("eth_a", "10.0.0.2/24");
	await_heard("10.0.0.2");
	connection_to(reusable, "10.0.0.2");
	CHECK_OK(rdma_connect(client_new(RDMA_PS_UDP, "10.0.0.2", port_of(datagrams)), NULL));
	AWAIT(datagrams, CONNECT_REQUEST);
}

static void take_over_address(int channel, int unused)
{
	(void)unused;
	hear_done(channel);
	address_add("wire-far", "10.0.0.7/24");
	struct rdma_cm_id *listener = listener_new(RDMA_PS_TCP, "10.0.0.7", A_PORT);
	tell_done(channel);
	accept_next(listener);
	tell_done(channel);
}

TEST(an_address_moves_to_another_host)
{
	struct child far = far_host_start(take_over_address, 0);
	far_host_go(far, "10.0.0.1/24", "10.0.0.2/24");
	address_add("wire", "10.0.0.7/24");
	struct rdma_cm_id *listener = listener_new(RDMA_PS_TCP, "10.0.0.7", A_PORT);
	struct connection old = connection_to(listener, "10.0.0.7");
	CHECK_OK(rdma_destroy_id(listener));

	shell("ip address del 10.0.0.7/24 dev wire");
	EXPECT_EVENT(old.client->verbs, IBV_EVENT_GID_CHANGE);
	/* Shared memory needs no address. */
	if (strcmp(MUST(getenv("FERRULE_LINK")), "auto") == 0) {
		CHECK_OK(rdma_disconnect(old.client));
		AWAIT(old.server, DISCONNECTED);
	}
	tell_done(far.channel);
	hear_done(far.channel);
	connect_to("10.0.0.7", A_PORT);
	hear_done(far.channel);
	far_host_join(far);
}

/* The sockets of a link-local address belong to one interface. */
TEST(a_replaced_interface_has_the_same_link_local_address)
{
	next_client = &(struct client){ "wire", "fe80::2/64", "fe80::1%wire-far" };
	struct child client = far_host_start(be_client, 0);
	shell("ip link del wire");
	veth_add("wire", 0);
	address_add("wire", "fe80::1/64");
	await_running("wire");
	struct rdma_cm_id *listener = listener_new(RDMA_PS_TCP, "::", A_PORT);
	struct ibv_context *context = device_open(0);

	shell("ip link del wire");
	veth_add("wire", client.pid);
	far_host_go(client, "fe80::1/64", next_client->address);
	struct ibv_gid_entry entry;
	while (ibv_query_gid_ex(context, PORT, 0, &entry, 0) ||
	       entry.ndev_ifindex != if_nametoindex("wire") ||
	       port_attr(context).state != IBV_PORT_ACTIVE)
		skip_event(context);
	serve(listener, client, "wire");
}

TEST(a_new_address_can_be_bound_at_once)
{
	enter_with_eth_a();
	connection_to(listener_new(RDMA_PS_TCP, "10.0.0.1", 0), "10.0.0.1");

	address_add("eth_a", "10.0.0.2/24");
	struct connection ends = connection_to(listener_new(RDMA_PS_TCP, "10.0.0.2", 0), "10.0.0.2");
	check_message(ends.client, ends.server);
	shell("ip address del 10.0.0.2/24 dev eth_a");
	CHECK_FAILS(try_bind(id_new(RDMA_PS_TCP), "10.0.0.2", 0), EADDRNOTAVAIL);
}

TEST(a_wildcard_leaves_most_descriptors_on_a_host_of_containers)
{
	enum { LIMIT = 1024 };
	network_enter();
	shell("for i in $(seq 100); do echo link add pod$i up type veth peer name far$i;"
	      "echo link set far$i up; echo address add fe80::$i/64 dev pod$i nodad; done | ip -batch -");
	struct child client = client_start(&(struct client){ "uplink", "10.0.0.2/24", "10.0.0.1" });
	address_add("uplink", "10.0.0.1/24");
	await_running("pod100");
	CHECK_OK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){ LIMIT, LIMIT }));

	record_messages();
	struct rdma_cm_id *listener = listener_new(RDMA_PS_TCP, "::", A_PORT);
	CHECK(device_count() > LIMIT / 16);
	int left = 0;
	for (int fd = 0; fd < LIMIT; fd++)
		left += fcntl(fd, F_GETFD) < 0;
	CHECK(left > LIMIT / 2);
	serve(listener, client, "uplink");
	EXPECT_NO_MESSAGE();
}

static int try_resolve(struct rdma_cm_id *id, const char *address)
{
	union ip ip = ip_of(address, A_PORT);
	return rdma_resolve_addr(id, NULL, &ip.any, PATIENCE_MS);
}

TEST(only_a_route_over_no_device_is_an_event)
{
	network_enter();
	use_setting("NETDEV", "eth_a");
	veth_add("eth_a", 0);
	veth_add("eth_b", 0);
	address_add("eth_a", "10.0.1.1/24");
	address_add("eth_a", "fd00::1/64");
	address_add("eth_b", "10.0.2.1/24");
	await_running("eth_a");
	await_running("eth_b");
	shell("ip route add unreachable 10.0.3.0/24 && ip route add prohibit 10.0.4.0/24");

	struct rdma_cm_id *id = id_new(RDMA_PS_TCP), *bound = id_new(RDMA_PS_TCP);
	CHECK_FAILS(try_resolve(id, "10.0.3.2"), EHOSTUNREACH);
	CHECK_FAILS(try_resolve(id, "10.0.4.2"), EACCES);
	CHECK_FAILS(try_resolve(id, "10.0.5.2"), ENETUNREACH);
	CHECK_FAILS(try_resolve(id, "fd01::2"), ENETUNREACH);
	CHECK_OK(try_bind(bound, "fd00::1", 0));
	CHECK_FAILS(try_resolve(bound, "fd01::2"), ENETUNREACH);
	AWAIT_NOTHING(id);

	CHECK_OK(try_resolve(id, "10.0.2.2"));
	CHECK_EQ(AWAIT(id, ADDR_ERROR).is.status, -ENODEV);
	resolve(id, "10.0.1.2", A_PORT);
	resolve(bound, "fd00::2", A_PORT);
}
