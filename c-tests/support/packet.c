#include "packet.h"

#include <arpa/inet.h>
#include <string.h>
#include <unistd.h>

enum { SOURCE_PORT = 50000 };

static uint32_t crc(uint32_t polynomial, uint32_t state, const void *data, size_t length)
{
	for (size_t i = 0; i < length; i++) {
		state ^= ((const uint8_t *)data)[i];
		for (int bit = 0; bit < 8; bit++)
			state = state >> 1 ^ (state & 1 ? polynomial : 0);
	}
	return state;
}

void put32(uint8_t *at, uint32_t value)
{
	memcpy(at, &(uint32_t){ htonl(value) }, 4);
}

struct packet packet_to(uint16_t port)
{
	uint32_t loopback = htonl(INADDR_LOOPBACK);
	return (struct packet){
		.ip = { .version = 4,
			.ihl = 5,
			.frag_off = htons(IP_DF),
			.protocol = IPPROTO_UDP,
			.saddr = loopback,
			.daddr = loopback },
		.udp = { .source = htons(SOURCE_PORT), .dest = htons(port) },
	};
}

struct packet sealed(struct packet packet)
{
	size_t udp_length = sizeof(packet.udp) + packet.length;
	packet.udp.len = htons(udp_length + TRAILER);
	packet.ip.tot_len = htons(sizeof(packet.ip) + udp_length + TRAILER);

	uint8_t *trailer = packet.bytes + packet.length;
	if (ntohs(packet.udp.dest) == UET_PORT) {
		put32(trailer, ~crc(0x82f63b78, ~0u, &packet.ip.saddr, 8 + udp_length));
	} else {
		struct packet masked = packet;
		masked.ip.tos = masked.ip.ttl = masked.bytes[4] = 0xff;
		masked.ip.check = masked.udp.check = 0xffff;
		uint32_t state = crc(0xedb88320, ~0u, &(uint64_t){ UINT64_MAX }, 8);
		put32(trailer, __builtin_bswap32(~crc(0xedb88320, state, &masked,
						      sizeof(masked.ip) + udp_length)));
	}
	packet.length += TRAILER;
	return packet;
}

void inject(struct packet packet)
{
	int fd = socket(AF_INET, SOCK_DGRAM, 0);
	struct sockaddr_in from = { AF_INET, packet.udp.source, { packet.ip.saddr }, { 0 } };
	struct sockaddr_in to = { AF_INET, packet.udp.dest, { packet.ip.daddr }, { 0 } };
	/* This makes the IP id 0. */
	CHECK_OK(
		setsockopt(fd, IPPROTO_IP, IP_MTU_DISCOVER, &(int){ IP_PMTUDISC_DO }, sizeof(int)));
	CHECK_OK(bind(fd, (struct sockaddr *)&from, sizeof(from)));
	CHECK_EQ(sendto(fd, packet.bytes, packet.length, 0, (struct sockaddr *)&to, sizeof(to)),
		 packet.length);
	CHECK_OK(close(fd));
}
