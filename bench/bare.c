/* Programs that do just the work that a row of the benchmark needs, with no keys, queues, timers or
 * locks. Where one of them misses a row's target, so must a provider.
 *
 *   cc -O2 bare.c -lisal -o bare && ./bare [NAME...]
 *
 * Prints as floors.c does. Those with a number of senders in their name pin nothing, and a sender
 * polls as verbs programs do, with a yield whenever it finds nothing.
 */
#include "floors.h"

#include <isa-l/crc.h>
#include <linux/filter.h>

enum { IP_HEADER = 20, HEADER = 12, ACK = HEADER + 8 };
enum { LARGE_BUFFER = 4 << 20, SMALL_BUFFER = 212992 };
/* A variant has these flags, and a number of senders. With none, two processes are pinned. */
enum { RAW = 1 << 8, SENDERS = RAW - 1 };

static const double DURATION = 0.5;

static void need(int condition, const char *what)
{
	if (!condition) {
		perror(what);
		exit(1);
	}
}

/* Forks the senders. Returns which one this is, from 1, or 0 in the receiver. */
static int start_senders(int senders)
{
	int index = senders ? 0 : in_peer();
	for (int i = 1; i <= senders && !index; i++)
		index = in_new_process() ? i : 0;
	memset(index ? buffer : sink, 1, BIG);
	for (shared->ping++; shared->ping <= (senders ?: 1);)
		sched_yield();
	return index;
}

/* The receiver of long messages copies them from the senders' ordinary pages to its own. Before and
 * after, it reads whether the sender still has its region and its QP. */
static double pull_stream(int senders)
{
	int found[2];
	struct iovec local[] = {{sink, BIG}, {found, sizeof found}};
	struct iovec remote[] = {{buffer, BIG}, {&peer_count, 4}, {&senders, 4}};
	for (int index = start_senders(senders); index;)
		sched_yield();
	double start = now();
	long copies = 0;
	for (; now() - start < DURATION; copies++) {
		pid_t sender = peers[copies % peer_count];
		need(process_vm_readv(sender, local + 1, 1, remote + 1, 2, 0) > 0 &&
			     process_vm_readv(sender, local, 2, remote, 3, 0) > BIG,
		     "process_vm_readv");
	}
	return (double)copies * BIG / (now() - start) / 1e6;
}

/* RoCE has one port for all the processes of an address. So no socket is connected, and the kernel
 * steers each packet by a number in it: here the first byte. */
static struct sockaddr_in address = {.sin_family = AF_INET};
static int ends[1 + MAX_PEERS], framing;
static char outgoing[1 << 16], incoming[1 << 16];
static char *const first_packet = outgoing + 64;

static void attach(int fd, int option, struct sock_filter *code, int steps)
{
	struct sock_fprog program = {steps, code};
	need(!setsockopt(fd, SOL_SOCKET, option, &program, sizeof program), "a filter");
}

/* A raw socket sees every packet of its address. It sends UDP, which a UDP socket has to discard. */
static int open_raw_end(int index, int udp)
{
	struct sock_filter code[] = {
		BPF_STMT(BPF_LD | BPF_B | BPF_ABS, framing),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, index, 0, 1),
		BPF_STMT(BPF_RET | BPF_K, UINT32_MAX),
		BPF_STMT(BPF_RET | BPF_K, 0),
	};
	int fd = socket(AF_INET, SOCK_RAW, IPPROTO_UDP);
	need(!bind(fd, (void *)&address, sizeof address), "a raw socket");
	attach(fd, SO_ATTACH_FILTER, code, 4);
	attach(udp, SO_ATTACH_FILTER, code + 3, 1);
	return fd;
}

static void open_ends(int count, int raw, int size)
{
	struct sock_filter steer[] = {BPF_STMT(BPF_LD | BPF_B | BPF_ABS, 0),
				      BPF_STMT(BPF_RET | BPF_A, 0)};
	int on = 1, no_fragments = IP_PMTUDISC_DO, segment = PACKET;
	framing = raw ? IP_HEADER + sizeof(struct udphdr) : 0;
	address.sin_addr.s_addr = htonl(INADDR_LOOPBACK), address.sin_port = 0;
	for (int index = 0; index < count; index++) {
		socklen_t len = sizeof address;
		int fd = socket(AF_INET, SOCK_DGRAM, 0);
		setsockopt(fd, SOL_SOCKET, SO_REUSEPORT, &on, sizeof on);
		need(!bind(fd, (void *)&address, len), "bind");
		getsockname(fd, (void *)&address, &len);
		attach(fd, SO_ATTACH_REUSEPORT_CBPF, steer, 2);
		setsockopt(fd, SOL_UDP, UDP_GRO, &on, sizeof on);
		setsockopt(fd, SOL_UDP, UDP_SEGMENT, &segment, sizeof segment);
		setsockopt(fd, SOL_IP, IP_RECVTOS, &on, sizeof on);
		fd = ends[index] = raw ? open_raw_end(index, fd) : fd;
		setsockopt(fd, SOL_SOCKET, SO_RCVBUF, &size, sizeof size);
		setsockopt(fd, SOL_IP, IP_MTU_DISCOVER, &no_fragments, sizeof no_fragments);
	}
}

/* Sends `len` bytes from `first_packet` on. */
static void transmit(int from, int len)
{
	char *bytes = first_packet;
	if (framing) {
		len += sizeof(struct udphdr), bytes -= sizeof(struct udphdr);
		struct udphdr udp = {.uh_dport = address.sin_port, .uh_ulen = htons(len)};
		memcpy(bytes, &udp, sizeof udp);
	}
	need(sendto(ends[from], bytes, len, 0, (void *)&address, sizeof address) == len, "sendto");
}

/* Returns the length of a datagram's payload, which is at `incoming + framing`, or 0. */
static int receive(int at, int flags)
{
	struct sockaddr_in from;
	char control[64];
	struct iovec iov = {incoming, sizeof incoming};
	struct msghdr msg = {&from, sizeof from, &iov, 1, control, sizeof control, 0};
	/* A raw socket shows the IP header, with the source and the traffic class. */
	int len = framing ? recv(ends[at], incoming, sizeof incoming, flags) :
			    recvmsg(ends[at], &msg, flags);
	return len < 0 ? 0 : len - framing;
}

/* Of a packet of `len` bytes, whose last four hold it. */
static uint32_t checksum(const char *packet, int len)
{
	return crc32_gzip_refl(0, (const unsigned char *)packet, len - 4);
}

static void seal(char *packet, int len)
{
	memcpy(packet + len - 4, &(uint32_t){checksum(packet, len)}, 4);
}

static void verify(const char *packet, int len)
{
	need(!memcmp(packet + len - 4, &(uint32_t){checksum(packet, len)}, 4), "a CRC");
}

static void send_sealed(int from, int to, int len)
{
	first_packet[0] = to;
	seal(first_packet, len);
	transmit(from, len);
}

/* A message is acknowledged before the program sees it, so the answer is a second datagram. */
static double acknowledged_latency(int variant)
{
	enum { MESSAGE = HEADER + 12 };
	open_ends(2, variant & RAW, LARGE_BUFFER);
	int side = in_peer();
	for (int i = 0; side || i < MAX_SAMPLES; i++) {
		double start = now();
		if (!side)
			send_sealed(side, !side, MESSAGE);
		for (int len = 0; len != MESSAGE;)
			if ((len = receive(side, MSG_DONTWAIT)))
				verify(incoming + framing, len);
		send_sealed(side, !side, ACK);
		if (side)
			send_sealed(side, !side, MESSAGE);
		else
			samples[i] = now() - start;
	}
	return median_half_trip_us(MAX_SAMPLES);
}

/* Each ACK lets it gather, checksum and send `bursts`. */
static void send_bursts(int index, int bursts)
{
	first_packet[0] = 0;
	for (long offset = 0;;) {
		while (!receive(index, MSG_DONTWAIT))
			sched_yield();
		for (int burst = 0; burst < bursts; burst++) {
			for (int i = 0; i < BURST; i++, offset = (offset + PAYLOAD) % BIG) {
				char *packet = first_packet + i * PACKET;
				memcpy(packet + HEADER, buffer + offset, PAYLOAD);
				seal(packet, PACKET);
			}
			transmit(index, BURST * PACKET);
		}
	}
}

/* The receiver checks and places each packet. Its ACKs go to the senders in turn, and invite no more
 * than its socket can hold, so nothing is lost. */
static double checksummed_stream(int variant)
{
	int senders = variant & SENDERS, window = senders ? 4 : WINDOW, per_ack = window / 4;
	open_ends(1 + (senders ?: 1), variant & RAW, senders ? SMALL_BUFFER : LARGE_BUFFER);
	int index = start_senders(senders);
	if (index)
		send_bursts(index, per_ack);
	long acks = 0, packets = 0;
	double start = now();
	while (now() - start < DURATION) {
		while ((acks + 1) * per_ack <= packets / BURST + window)
			send_sealed(0, 1 + acks++ % peer_count, ACK);
		int len = receive(0, senders ? 0 : MSG_DONTWAIT);
		for (char *packet = incoming + framing; len >= PACKET; len -= PACKET, packet += PACKET) {
			verify(packet, PACKET);
			memcpy(sink + packets++ * PAYLOAD % BIG, packet + HEADER, PAYLOAD);
		}
	}
	return packets * PAYLOAD / (now() - start) / 1e6;
}

static const struct floor floors[] = {
	{"shm-bw", "MB/s", pull_stream, 0},
	{"shm-1-bw", "MB/s", pull_stream, 1},
	{"shm-16-bw", "MB/s", pull_stream, 16},
	{"udp-lat", "us", acknowledged_latency, 0},
	{"udp-bw", "MB/s", checksummed_stream, 0},
	{"udp-1-bw", "MB/s", checksummed_stream, 1},
	{"udp-16-bw", "MB/s", checksummed_stream, 16},
	{"raw-lat", "us", acknowledged_latency, RAW},
	{"raw-bw", "MB/s", checksummed_stream, RAW},
	{"raw-1-bw", "MB/s", checksummed_stream, RAW | 1},
	{"raw-16-bw", "MB/s", checksummed_stream, RAW | 16},
	{0},
};

int main(int argc, char **argv)
{
	measure_floors(floors, argc, argv);
}
