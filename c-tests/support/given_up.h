/* Checking what becomes of a region whose pages the program gives up. */
#pragma once

#include "outside.h"
#include "stress.h"

enum { PIECE = 64 * KIB };

/* A region, and all that will try to reach it. That is made first, so that it cannot come to lie
 * at the region's address. */
struct watched {
	uint8_t *data;
	struct ibv_mr *mr;
	struct pair rc, ru, reader, writer, receiver, sender;
};

/* Opens the device, and records messages. */
struct watched *watched_new(void);
/* Registers PIECE bytes, and posts a receive into them. */
void watch(struct watched *watched, uint8_t *data);

/* A peer can write and read the PIECE bytes at `data` through `mr`. */
void check_reachable(const struct watched *watched, const struct ibv_mr *mr, uint8_t *data);
/* Every access fails, and the first line ends with `how`. */
void check_unreachable(struct watched *watched, const char *how);
/* The same once other data lies at the address. That stays, until it is registered itself. */
void check_replaced(struct watched *watched, const char *how);
