/* Ids at each step of their way, and the events between the steps. */
#pragma once

#include <rdma/rdma_cma.h>
#include <rdma/rdma_verbs.h>

#include "../support/child.h"
#include "../support/work.h"

/* The reasons that a REJECTED event carries as its status. */
enum { NO_LISTENER = 8, BY_CONSUMER = 28 };

union ip {
	struct sockaddr any;
	struct sockaddr_in v4;
	struct sockaddr_in6 v6;
};

union ip ip_of(const char *text, int port);
/* The first address of the first device. */
const char *our_address(void);
int port_of(struct rdma_cm_id *id);
#define CHECK_ADDRESS(address, text, port) check_address(__FILE__, __LINE__, address, text, port)

/* For the calls that return -1 and errno. */
#define CHECK_FAILS(call, error)        \
	do {                            \
		CHECK_EQ(call, -1);     \
		CHECK_EQ(errno, error); \
	} while (0)

/* An acknowledged event, with its private data. */
struct event {
	struct rdma_cm_event is;
	uint8_t data[256];
};

/* Awaits the next event of the id's channel, and checks its type. */
#define AWAIT(id, type) await_event(__FILE__, __LINE__, (id)->channel, RDMA_CM_EVENT_##type)
#define AWAIT_NOTHING(id) CHECK(!is_readable((id)->channel->fd, QUIET_MS))

/* Each of these has a channel of its own. */
struct rdma_cm_id *id_new(enum rdma_port_space space);
int try_bind(struct rdma_cm_id *id, const char *address, int port);
struct rdma_cm_id *listener_new(enum rdma_port_space space, const char *address, int port);
/* Resolves the address and the route. */
void resolve(struct rdma_cm_id *id, const char *address, int port);
/* A resolved id with a queue pair. */
struct rdma_cm_id *client_new(enum rdma_port_space space, const char *address, int port);
/* A listener on our address in another process, which `serve` is given. Returns its port. */
int server_start(struct child *child, void (*serve)(struct rdma_cm_id *listener, int channel));

void add_qp(struct rdma_cm_id *id);
/* Takes the listener's next request, and returns its id once it is established. */
struct rdma_cm_id *accept_next(struct rdma_cm_id *listener);
struct rdma_cm_id *connect_to(const char *address, int port);

struct connection {
	struct rdma_cm_id *client, *server;
};

/* Both ends in this process. */
struct connection connection_to(struct rdma_cm_id *listener, const char *address);
/* Sends a message from one end to the other, and compares it. */
void check_message(struct rdma_cm_id *from, struct rdma_cm_id *to);

void check_address(const char *file, int line, struct sockaddr *address, const char *text,
		   int port);
struct event await_event(const char *file, int line, struct rdma_event_channel *channel,
			 enum rdma_cm_event_type type);
