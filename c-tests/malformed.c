/* Hand-made packets from a plain UDP socket to the device on 127.0.0.1. A good one is delivered,
 * and a bad one is dropped and harms nothing. Whoever runs a case checks the counter that it names.
 */
#include <arpa/inet.h>
#include <string.h>
#include <unistd.h>

#include "support/child.h"
#include "support/job.h"
#include "support/outside.h"
#include "support/packet.h"
#include "support/work.h"

enum { PAYLOAD = 16, DETH = 8, UD_SEND_ONLY = 0x64, RC_SEND_ONLY = 0x04 };

/* A send of pattern 1 that `to` would accept, still without its trailer. */
static struct packet send_for(const struct endpoint *to)
{
	enum ibv_qp_type type = to->options.type;
	uint32_t qpn = to->qp->qp_num;
	struct packet packet = packet_to(type == IBV_QPT_RU ? UET_PORT : ROCE_PORT);
	if (type == IBV_QPT_RU) {
		/* A RUD request that opens a PDC, then a standard SES header. */
		const uint32_t words[14] = { 0x118cffff,	 0x12345,
					     0x00010000,	 0x050b0007,
					     to->options.job_id, (qpn & 0xfff) << 16 | qpn >> 12,
					     [13] = PAYLOAD };
		FOR_EACH(word, words)
			put32(packet.bytes + 4 * (word - words), *word);
		packet.length = sizeof(words);
	} else {
		put32(packet.bytes,
		      (type == IBV_QPT_UD ? UD_SEND_ONLY : RC_SEND_ONLY) << 24 | 0xffff);
		put32(packet.bytes + 4, qpn);
		put32(packet.bytes + 8, to->options.attr.rq_psn);
		put32(packet.bytes + BTH, QKEY);
		put32(packet.bytes + BTH + 4, 0x123);
		packet.length = type == IBV_QPT_UD ? BTH + DETH : BTH;
	}
	fill_pattern(packet.bytes + packet.length, PAYLOAD, 1);
	packet.length += PAYLOAD;
	return packet;
}

static struct endpoint *listener(enum ibv_qp_type type)
{
	struct endpoint *endpoint = pair_of(type).b;
	union ibv_gid gid = device_gid(endpoint->context, 0);
	CHECK_OK(memcmp(&gid.raw[12], &(uint32_t){ htonl(INADDR_LOOPBACK) }, 4));
	post_recv(endpoint);
	return endpoint;
}

static void check_only_a_good_packet_arrives(struct endpoint *to)
{
	EXPECT_NOTHING(to->recv_cq);
	CHECK_BLANK(to->buffer.data, 200);
	inject(sealed(send_for(to)));
	CHECK_EQ(EXPECT_OK(to->recv_cq).byte_len, payload_offset(to) + PAYLOAD);
	CHECK_PATTERN(to->buffer.data + payload_offset(to), PAYLOAD, 1);
}

static const enum ibv_qp_type TYPES[] = { IBV_QPT_RC, IBV_QPT_UD, IBV_QPT_RU };

/* crc_errors: 3 */
TEST(a_flipped_bit)
{
	FOR_EACH(type, TYPES) {
		note("%s", type_name(*type));
		struct endpoint *to = listener(*type);
		struct packet packet = sealed(send_for(to));
		packet.bytes[packet.length - TRAILER - 1] ^= 1;
		inject(packet);
		check_only_a_good_packet_arrives(to);
	}
}

/* malformed_packets: 6 */
TEST(headers_that_do_not_parse)
{
	struct endpoint *to = listener(IBV_QPT_UD);
	struct packet good = send_for(to), bad[] = { good, good, good, good };
	bad[0].bytes[0] = 0x7f; /* no such opcode */
	bad[1].bytes[1] = 0x01; /* transport version */
	bad[2].length = BTH + 4;
	bad[3].bytes[1] = 0x30; /* more padding than payload */
	bad[3].length = BTH + DETH;
	FOR_EACH(packet, bad)
		inject(sealed(*packet));
	check_only_a_good_packet_arrives(to);

	to = listener(IBV_QPT_RU);
	bad[0] = bad[1] = send_for(to);
	bad[0].bytes[0] = 0xf9; /* no such PDS type */
	bad[1].length = 12 + 20;
	inject(sealed(bad[0]));
	inject(sealed(bad[1]));
	check_only_a_good_packet_arrives(to);
}

/* pkey_violations, unknown_qp_packets and wrong_source_packets: 1 each */
TEST(packets_for_someone_else)
{
	struct endpoint *to = listener(IBV_QPT_RC);
	struct packet good = send_for(to), bad[] = { good, good, good };
	bad[0].bytes[3] = 0x01;
	bad[1].bytes[7] ^= 0x80;
	bad[2].ip.saddr = htonl(INADDR_LOOPBACK + 1);
	FOR_EACH(packet, bad)
		inject(sealed(*packet));
	check_only_a_good_packet_arrives(to);
}

TEST(every_truncation)
{
	FOR_EACH(type, TYPES) {
		note("%s", type_name(*type));
		struct endpoint *to = listener(*type);
		for (struct packet packet = sealed(send_for(to)); packet.length-- > 0;)
			inject(packet);
		check_only_a_good_packet_arrives(to);
	}
}

/* Hands a packet to slot 0 as a local peer would that had received it from `source`. */
static void relay(struct packet packet, const char *source)
{
	enum { VERSION = 5, RELAY = 2, SOURCE_AT = 7, PACKET_AT = 23 };
	uint8_t message[PACKET_AT + sizeof(packet.bytes)] = { VERSION, RELAY };
	CHECK_EQ(inet_pton(AF_INET6, source, message + SOURCE_AT), 1);
	memcpy(message + PACKET_AT, packet.bytes, packet.length);

	int fd = connect_to_first_slot();
	tell(fd, message, PACKET_AT + packet.length);
	CHECK_OK(close(fd));
}

static void relay_as_nobody(int channel, int unused)
{
	(void)unused;
	struct packet packet;
	become_nobody();
	HEAR(channel, packet);
	relay(packet, "::ffff:192.0.2.9");
	relay(packet, "::ffff:127.0.0.9");
}

/* As root. wrong_source_packets: 1 */
TEST(another_user_cannot_pose_as_a_remote_host)
{
	struct child child = child_start(relay_as_nobody, 0);
	struct endpoint *to = listener(IBV_QPT_UD);
	struct packet packet = send_for(to);
	const struct iphdr *header = (void *)(to->buffer.data + GRH_SIZE - sizeof(*header));
	post_recv(to);
	TELL(child.channel, packet);
	child_join(child);
	EXPECT_OK(to->recv_cq);
	CHECK_EQ(header->saddr, inet_addr("127.0.0.9"));
	EXPECT_NOTHING(to->recv_cq);

	relay(packet, "::ffff:192.0.2.9");
	EXPECT_OK(to->recv_cq);
	CHECK_EQ(header->saddr, inet_addr("192.0.2.9"));
}
