/* Checked traffic in both directions between two processes, which make the same calls. */
#pragma once

#include "child.h"
#include "work.h"

enum { EXCHANGE_LENGTH = 200 * KIB };

/* The types that lose nothing at the rate of an exchange. */
extern const enum ibv_qp_type EXCHANGE_TYPES[3];

/* `side` is 0 in one process and 1 in the other, which may be on the same device. */
struct options exchange_options(enum ibv_qp_type type, int side);

/* Sends and, if the type can, reads and writes. A datagram has the length of the port's MTU. */
void exchange_data(int channel, struct endpoint *self);
