/* Plain TCP, for librspreload to carry over RDMA. */
#include <arpa/inet.h>
#include <unistd.h>

#include "../support/stress.h"

enum { LENGTH = 300 * KIB };

static struct sockaddr_in loopback(int port)
{
	return (struct sockaddr_in){ .sin_family = AF_INET,
				     .sin_port = htons(port),
				     .sin_addr.s_addr = htonl(INADDR_LOOPBACK) };
}

static void send_pattern(int fd, uint32_t seed)
{
	uint8_t *data = memory_new(LENGTH);
	fill_pattern(data, LENGTH, seed);
	CHECK_EQ(write(fd, data, LENGTH), LENGTH);
}

static void receive_pattern(int fd, uint32_t seed)
{
	uint8_t *data = memory_new(LENGTH);
	for (ssize_t done = 0, got; done < LENGTH; done += got)
		CHECK((got = read(fd, data + done, LENGTH - done)) > 0);
	CHECK_PATTERN(data, LENGTH, seed);
}

static void call(int channel, int port)
{
	struct sockaddr_in address = loopback(port);
	int fd = socket(AF_INET, SOCK_STREAM, 0);
	CHECK_OK(connect(fd, (struct sockaddr *)&address, sizeof(address)));
	send_pattern(fd, 1);
	receive_pattern(fd, 2);
	tell_done(channel);
	CHECK_OK(close(fd));
}

TEST(a_stream_in_both_directions)
{
	enum { TCP_PORT = 7471 };
	struct sockaddr_in address = loopback(TCP_PORT);
	int listener = socket(AF_INET, SOCK_STREAM, 0);
	CHECK_OK(bind(listener, (struct sockaddr *)&address, sizeof(address)));
	CHECK_OK(listen(listener, 1));
	struct child client = child_start(call, TCP_PORT);
	int fd = accept(listener, NULL, NULL);
	receive_pattern(fd, 1);
	send_pattern(fd, 2);
	hear_done(client.channel);
	CHECK_OK(close(fd));
	child_join(client);
}
