/* A server that opens its device as root, and later becomes nobody. These run as root. */
#include <stdlib.h>
#include <string.h>

#include "support/exchange.h"
#include "support/outside.h"

/* What a process has done when it drops root. */
enum moment { NOTHING, OPENED, MADE_QPS, EXCHANGED, NEVER };

static struct {
	enum moment moments[2];
	const char *addresses[2];
} scene;

enum { SERVER, CLIENT };

static bool link_is(const char *name)
{
	return strcmp(MUST(getenv("FERRULE_LINK")), name) == 0;
}

static void drop_at(int side, enum moment moment)
{
	if (scene.moments[side] == moment)
		become_nobody();
}

static void take_part(int channel, int side)
{
	use_setting("NETDEV", scene.addresses[side]);
	if (scene.moments[side] == NOTHING && link_is("raw"))
		use_setting("LINK", "udp");
	if (side == CLIENT)
		hear_done(channel);
	drop_at(side, NOTHING);
	device_open(0);
	drop_at(side, OPENED);

	struct endpoint *ends[COUNT(EXCHANGE_TYPES)];
	for (size_t i = 0; i < COUNT(ends); i++) {
		struct options options = exchange_options(EXCHANGE_TYPES[i], side);
		ends[i] = endpoint_open(&options);
	}
	drop_at(side, MADE_QPS);
	if (side == SERVER)
		tell_done(channel);

	FOR_EACH(end, ends)
		exchange_data(channel, connect_over(channel, *end));
	drop_at(side, EXCHANGED);
	FOR_EACH(end, ends)
		exchange_data(channel, *end);
}

static void be_the_server(int channel, int unused)
{
	(void)channel, (void)unused;
	struct child client = child_start(take_part, CLIENT);
	take_part(client.channel, SERVER);
	child_join(client);
}

static void play(enum moment server, enum moment client, const char *client_address)
{
	note("the server drops root at %d, and the client on %s at %d", server, client_address,
	     client);
	scene = (__typeof__(scene)){ { server, client }, { "127.0.0.1", client_address } };
	child_join(child_start(be_the_server, 0));
}

TEST(a_peer_on_another_address)
{
	for (enum moment moment = OPENED; moment < NEVER; moment++) {
		play(moment, NEVER, "127.0.0.2");
		play(moment, NOTHING, "127.0.0.2");
	}
}

TEST(a_peer_on_the_same_address)
{
	for (enum moment moment = OPENED; moment < NEVER; moment++) {
		play(moment, NEVER, "127.0.0.1");
		play(moment, moment, "127.0.0.1");
		/* Sockets that root has made are not for other users. */
		if (moment == OPENED || link_is("auto"))
			play(moment, NOTHING, "127.0.0.1");
	}
}
