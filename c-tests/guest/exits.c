/* Verbs in exit handlers and destructors. Whoever runs a case counts its messages. */
#include <dlfcn.h>
#include <stdlib.h>

#include "../cm/ids.h"
#include "../support/stress.h"
#include "libraries/early_handlers.h"

/* Each is one packet, which is dropped and counted, since no receive is posted. */
static void send_a_stray(struct pair datagrams)
{
	post_recv(datagrams.a);
	COMPLETE_NEW(datagrams.a, IBV_WR_SEND, 8, IBV_WC_SUCCESS);
	/* The message after it shows that it has arrived. */
	struct endpoint to_itself = endpoint_redirected(datagrams.a, endpoint_address(datagrams.a));
	COMPLETE_NEW(&to_itself, IBV_WR_SEND, 8, IBV_WC_SUCCESS);
	EXPECT_OK(datagrams.a->recv_cq);
}

static struct pair rc, ru, ud;
static struct connection connection;

static void open_all(void)
{
	rc = pair_of(IBV_QPT_RC), ru = pair_of(IBV_QPT_RU), ud = pair_of(IBV_QPT_UD);
	connection = connection_to(listener_new(RDMA_PS_TCP, our_address(), 0), our_address());
}

static void use_all(void)
{
	transfer(rc, IBV_WR_RDMA_WRITE, 5000);
	transfer(ru, IBV_WR_SEND, 5000);
	CHECK(!is_readable(connection.client->channel->fd, 0));
	check_message(connection.client, connection.server);
	send_a_stray(ud);
}

static bool has_work_for_the_destructor;

__attribute__((destructor)) static void destruct(void)
{
	if (has_work_for_the_destructor)
		use_all();
}

TEST(six_kinds_of_handler)
{
	CHECK_OK(atexit(use_all));
	open_all();
	CHECK_OK(atexit(use_all));
	has_work_for_the_destructor = true;
	library_at_exit = use_all;
}

static void open_and_use_all(void)
{
	open_all();
	use_all();
}

TEST(the_first_verb_is_in_a_handler)
{
	CHECK_OK(atexit(open_and_use_all));
}

TEST(a_handler_of_quick_exit)
{
	CHECK_OK(at_quick_exit(use_all));
	open_all();
	quick_exit(EXIT_SUCCESS);
}

void plugin_loads(void)
{
	/* This ends the device's first thread. */
	CHECK_OK(ibv_close_device(device_open(0)));
	open_and_use_all();
}

void plugin_unloads(void)
{
	use_all();
}

TEST(under_dlopen_and_dlclose)
{
	CHECK_OK(dlclose(MUST(dlopen("libplugin.so", RTLD_NOW))));
}
