#include "ids.h"

#include <arpa/inet.h>
#include <netdb.h>
#include <string.h>

union ip ip_of(const char *text, int port)
{
	union ip ip = { .v6 = { 0 } };
	struct addrinfo hints = { .ai_flags = AI_NUMERICHOST }, *found;
	CHECK_OK(getaddrinfo(text, NULL, &hints, &found));
	memcpy(&ip, found->ai_addr, found->ai_addrlen);
	freeaddrinfo(found);
	ip.v6.sin6_port = htons(port);
	return ip;
}

const char *our_address(void)
{
	static char text[INET6_ADDRSTRLEN];
	if (!text[0]) {
		struct ibv_context *context = device_open(0);
		union ibv_gid gid = device_gid(context, 0);
		CHECK_OK(ibv_close_device(context));
		MUST(inet_ntop(AF_INET6, gid.raw, text, sizeof(text)));
	}
	return strncmp(text, "::ffff:", 7) == 0 ? text + 7 : text;
}

int port_of(struct rdma_cm_id *id)
{
	return ntohs(rdma_get_src_port(id));
}

void check_address(const char *file, int line, struct sockaddr *address, const char *text, int port)
{
	union ip expected = ip_of(text, port);
	size_t size = expected.any.sa_family == AF_INET ? sizeof(expected.v4) : sizeof(expected.v6);
	if (memcmp(address, &expected, size) != 0)
		fail(file, line, "the address is not %s, port %d", text, port);
}

struct event await_event(const char *file, int line, struct rdma_event_channel *channel,
			 enum rdma_cm_event_type type)
{
	struct rdma_cm_event *next;
	if (!is_readable(channel->fd, PATIENCE_MS))
		fail(file, line, "%s did not come", rdma_event_str(type));
	CHECK_OK(rdma_get_cm_event(channel, &next));
	if (next->event != type)
		fail(file, line, "%s with status %d came in place of %s",
		     rdma_event_str(next->event), next->status, rdma_event_str(type));

	struct event event = { .is = *next };
	if (next->param.conn.private_data_len)
		memcpy(event.data, next->param.conn.private_data, next->param.conn.private_data_len);
	CHECK_OK(rdma_ack_cm_event(next));
	return event;
}

struct rdma_cm_id *id_new(enum rdma_port_space space)
{
	struct rdma_cm_id *id;
	CHECK_OK(rdma_create_id(MUST(rdma_create_event_channel()), &id, NULL, space));
	return id;
}

int try_bind(struct rdma_cm_id *id, const char *address, int port)
{
	union ip ip = ip_of(address, port);
	return rdma_bind_addr(id, &ip.any);
}

struct rdma_cm_id *listener_new(enum rdma_port_space space, const char *address, int port)
{
	struct rdma_cm_id *id = id_new(space);
	CHECK_OK(try_bind(id, address, port));
	CHECK_OK(rdma_listen(id, 8));
	return id;
}

void resolve(struct rdma_cm_id *id, const char *address, int port)
{
	union ip ip = ip_of(address, port);
	CHECK_OK(rdma_resolve_addr(id, NULL, &ip.any, PATIENCE_MS));
	AWAIT(id, ADDR_RESOLVED);
	CHECK_OK(rdma_resolve_route(id, PATIENCE_MS));
	AWAIT(id, ROUTE_RESOLVED);
}

void add_qp(struct rdma_cm_id *id)
{
	struct ibv_qp_init_attr attr = {
		.qp_type = id->qp_type,
		.cap = { .max_send_wr = 8, .max_recv_wr = 8, .max_send_sge = 1, .max_recv_sge = 1 },
		.sq_sig_all = 1,
	};
	CHECK_OK(rdma_create_qp(id, NULL, &attr));
}

struct rdma_cm_id *client_new(enum rdma_port_space space, const char *address, int port)
{
	struct rdma_cm_id *id = id_new(space);
	resolve(id, address, port);
	add_qp(id);
	return id;
}

static void (*next_server)(struct rdma_cm_id *listener, int channel);

static void listen_and_serve(int channel, int unused)
{
	(void)unused;
	struct rdma_cm_id *listener = listener_new(RDMA_PS_TCP, our_address(), 0);
	int port = port_of(listener);
	TELL(channel, port);
	next_server(listener, channel);
}

int server_start(struct child *child, void (*serve)(struct rdma_cm_id *listener, int channel))
{
	int port;
	next_server = serve;
	*child = child_start(listen_and_serve, 0);
	HEAR(child->channel, port);
	return port;
}

static struct rdma_cm_id *accept_request(struct rdma_cm_id *listener)
{
	struct rdma_cm_id *id = AWAIT(listener, CONNECT_REQUEST).is.id;
	add_qp(id);
	CHECK_OK(rdma_accept(id, NULL));
	return id;
}

struct rdma_cm_id *accept_next(struct rdma_cm_id *listener)
{
	struct rdma_cm_id *id = accept_request(listener);
	AWAIT(id, ESTABLISHED);
	return id;
}

struct rdma_cm_id *connect_to(const char *address, int port)
{
	struct rdma_cm_id *id = client_new(RDMA_PS_TCP, address, port);
	CHECK_OK(rdma_connect(id, NULL));
	AWAIT(id, ESTABLISHED);
	return id;
}

struct connection connection_to(struct rdma_cm_id *listener, const char *address)
{
	struct rdma_cm_id *client = client_new(RDMA_PS_TCP, address, port_of(listener));
	CHECK_OK(rdma_connect(client, NULL));
	struct rdma_cm_id *server = accept_request(listener);
	AWAIT(client, ESTABLISHED);
	AWAIT(server, ESTABLISHED);
	return (struct connection){ client, server };
}

void check_message(struct rdma_cm_id *from, struct rdma_cm_id *to)
{
	char sent[] = "over a managed connection", received[sizeof(sent)] = "";
	struct ibv_mr *source = MUST(rdma_reg_msgs(from, sent, sizeof(sent)));
	struct ibv_mr *target = MUST(rdma_reg_msgs(to, received, sizeof(received)));
	CHECK_OK(rdma_post_recv(to, NULL, received, sizeof(received), target));
	CHECK_OK(rdma_post_send(from, NULL, sent, sizeof(sent), source, 0));
	EXPECT_OK(from->send_cq);
	EXPECT_OK(to->recv_cq);
	CHECK_OK(strcmp(received, sent));
	CHECK_OK(rdma_dereg_mr(source));
	CHECK_OK(rdma_dereg_mr(target));
}
