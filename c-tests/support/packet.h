/* Hand-made packets, sent from a plain UDP socket to the device on 127.0.0.1. */
#pragma once

#include <netinet/ip.h>
#include <netinet/udp.h>

#include "check.h"

enum { ROCE_PORT = 4791, UET_PORT = 4793, BTH = 12, TRAILER = 4 };

/* The headers that the kernel will write are here too, because the checksums cover them. */
struct packet {
	struct iphdr ip;
	struct udphdr udp;
	uint8_t bytes[128];
	size_t length;
};

/* An empty one from 127.0.0.1. */
struct packet packet_to(uint16_t port);
/* Stores in network byte order. */
void put32(uint8_t *at, uint32_t value);
/* Appends the ICRC of RoCEv2 or the CRC-32C of UET. */
struct packet sealed(struct packet packet);
void inject(struct packet packet);
