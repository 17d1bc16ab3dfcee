/* What this machine can move between two processes with no protocol on top.
 * These are the floors that the provider's benchmarks are compared with.
 *
 *   cc -O2 -pthread floors.c -o floors && ./floors [NAME...]
 *
 * Prints "name value unit" per line. Latencies are the median half round trip
 * of 8 bytes; streams carry 4096-byte payloads. Traffic stays on 127.0.0.1.
 * The raw-* floors need CAP_NET_RAW. Run it on an otherwise idle machine.
 */
#include "floors.h"

#include <pthread.h>
#include <sys/syscall.h>

/* Two sockets connected to each other; raw ones are told apart by address. */
static void socket_pair(int raw, int fd[2])
{
	struct sockaddr_in addr[2] = {0};
	int size = 4 << 20;
	for (int i = 0; i < 2; i++) {
		socklen_t len = sizeof addr[i];
		fd[i] = socket(AF_INET, raw ? SOCK_RAW : SOCK_DGRAM, raw ? RAW_PROTO : 0);
		if (fd[i] < 0) {
			perror("socket");
			exit(1);
		}
		addr[i].sin_family = AF_INET;
		addr[i].sin_addr.s_addr = htonl(INADDR_LOOPBACK + i);
		setsockopt(fd[i], SOL_SOCKET, SO_RCVBUF, &size, sizeof size);
		bind(fd[i], (void *)&addr[i], len);
		getsockname(fd[i], (void *)&addr[i], &len);
	}
	for (int i = 0; i < 2; i++)
		connect(fd[i], (void *)&addr[!i], sizeof addr[i]);
}

static double socket_latency(int raw)
{
	int fd[2];
	socket_pair(raw, fd);
	if (in_peer())
		for (;;)
			if (recv(fd[1], sink, 64, MSG_DONTWAIT) > 0)
				send(fd[1], buffer, 8, 0);
	for (int i = 0; i < MAX_SAMPLES; i++) {
		double start = now();
		send(fd[0], buffer, 8, 0);
		while (recv(fd[0], sink, 64, MSG_DONTWAIT) < 0)
			;
		samples[i] = now() - start;
	}
	close(fd[0]), close(fd[1]);
	return median_half_trip_us(MAX_SAMPLES);
}

enum stream { UDP_PLAIN, UDP_OFFLOAD, RAW_PLAIN };

static double socket_stream(int kind)
{
	int fd[2], on = 1, segment = PACKET, offload = kind == UDP_OFFLOAD;
	int batch = offload ? 1 : BURST, per_call = offload ? BURST : 1;
	struct iovec iov[BURST];
	struct mmsghdr msg[BURST] = {0};
	socket_pair(kind == RAW_PLAIN, fd);
	if (offload) {
		setsockopt(fd[0], SOL_UDP, UDP_SEGMENT, &segment, sizeof segment);
		setsockopt(fd[1], SOL_UDP, UDP_GRO, &on, sizeof on);
	}
	int receiver = in_peer();
	for (int i = 0; i < batch; i++) {
		iov[i] = (struct iovec){buffer + i * 2 * PACKET, per_call * PACKET + 64 * receiver};
		msg[i].msg_hdr = (struct msghdr){.msg_iov = &iov[i], .msg_iovlen = 1};
	}
	while (receiver)
		for (int n = recvmmsg(fd[1], msg, batch, MSG_DONTWAIT, NULL); n > 0; n--)
			shared->pong += msg[n - 1].msg_len / PACKET;
	double start = now();
	for (long sent = 0; now() - start < 1;)
		if (sent - shared->pong < WINDOW * BURST && sendmmsg(fd[0], msg, batch, 0) == batch)
			sent += BURST;
	close(fd[0]), close(fd[1]);
	return shared->pong * PAYLOAD / (now() - start) / 1e6;
}

static double cache_line_latency(int unused UNUSED)
{
	if (in_peer())
		for (;;)
			if (shared->ping != shared->pong)
				shared->pong = shared->ping;
	for (int i = 0; i < MAX_SAMPLES; i++) {
		double start = now();
		for (shared->ping++; shared->pong != shared->ping;)
			;
		samples[i] = now() - start;
	}
	return median_half_trip_us(MAX_SAMPLES);
}

static void write_into(pid_t pid, void *from, volatile void *to, size_t size)
{
	struct iovec local = {from, size}, remote = {(void *)to, size};
	if (process_vm_writev(pid, &local, 1, &remote, 1, 0) < 0) {
		perror("process_vm_writev");
		exit(1);
	}
}

static double cross_memory_latency(int unused UNUSED)
{
	static volatile long word;
	long seen = word = 0;
	pid_t parent = getpid();
	if (in_peer())
		for (;;)
			if (word != seen)
				seen = word, write_into(parent, &seen, &word, 8);
	for (long i = 1; i <= MAX_SAMPLES; i++) {
		double start = now();
		for (write_into(peer, &i, &word, 8); word != i;)
			;
		samples[i - 1] = now() - start;
	}
	return median_half_trip_us(MAX_SAMPLES);
}

static double copy_stream(int cross_memory)
{
	if (in_peer())
		pause();
	memset(buffer, 1, BIG);
	double start = now();
	long copies = 0;
	for (; now() - start < 1; copies++) {
		if (cross_memory)
			write_into(peer, buffer, sink, BIG);
		else
			memcpy(sink, buffer, BIG);
		__asm__ volatile("" : : "r"(sink) : "memory");
	}
	return (double)copies * BIG / (now() - start) / 1e6;
}

/* As in ib_write_lat: both programs spin on memory, a third thread receives. */
enum wake { WAKE_DEFAULT, WAKE_SHORT_SLICE, WAKE_FIFO };
static int wake_kind, wake_fd;
static volatile long delivered;

static void *deliver(void *unused UNUSED)
{
	struct {
		uint32_t size, policy;
		uint64_t flags;
		int32_t nice;
		uint32_t priority;
		uint64_t runtime, deadline, period;
	} attr = {.size = sizeof attr};
	if (wake_kind == WAKE_SHORT_SLICE)
		attr.runtime = 100000;
	if (wake_kind == WAKE_FIFO)
		attr.policy = SCHED_FIFO, attr.priority = 1;
	if (syscall(SYS_sched_setattr, 0, &attr, 0))
		perror("sched_setattr");
	for (long value; recv(wake_fd, &value, 8, 0) == 8;)
		delivered = value;
	return NULL;
}

static double wake_latency(int kind)
{
	int fd[2], count = 0;
	pthread_t thread;
	socket_pair(0, fd);
	int side = in_peer();
	wake_kind = kind, wake_fd = fd[side], delivered = 0;
	pthread_create(&thread, NULL, deliver, NULL);
	for (long seen = 0; side;)
		if (delivered != seen)
			seen = delivered, send(wake_fd, &seen, 8, 0);
	for (double begin = now(); count < MAX_SAMPLES && now() - begin < 2; count++) {
		long value = count + 1;
		double start = now();
		for (send(wake_fd, &value, 8, 0); delivered != value;)
			;
		samples[count] = now() - start;
	}
	pthread_cancel(thread), pthread_join(thread, NULL);
	close(fd[0]), close(fd[1]);
	return median_half_trip_us(count);
}

static const struct floor floors[] = {
	{"cache-line-lat", "us", cache_line_latency, 0},
	{"cross-memory-lat", "us", cross_memory_latency, 0},
	{"memcpy-bw", "MB/s", copy_stream, 0},
	{"cross-memory-bw", "MB/s", copy_stream, 1},
	{"udp-lat", "us", socket_latency, 0},
	{"raw-lat", "us", socket_latency, 1},
	{"udp-bw", "MB/s", socket_stream, UDP_PLAIN},
	{"udp-gso-bw", "MB/s", socket_stream, UDP_OFFLOAD},
	{"raw-bw", "MB/s", socket_stream, RAW_PLAIN},
	{"wake-lat", "us", wake_latency, WAKE_DEFAULT},
	{"wake-short-slice-lat", "us", wake_latency, WAKE_SHORT_SLICE},
	{"wake-fifo-lat", "us", wake_latency, WAKE_FIFO},
	{0},
};

int main(int argc, char **argv)
{
	measure_floors(floors, argc, argv);
}
