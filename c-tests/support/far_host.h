/* A second host for a case: a child in a namespace of its own. These need root. */
#pragma once

#include "child.h"
#include "network.h"

/* Enters a new namespace, and joins it to the child's by the veth pair `wire` and `wire-far`. The
 * child runs `body` once far_host_go() is called. Neither has an address on the wire yet. */
struct child far_host_start(void (*body)(int channel, int argument), int argument);

/* Gives each end of the wire its ADDRESS/PREFIX, and lets the child go on. */
void far_host_go(struct child far, const char *near_address, const char *far_address);

/* For several far hosts, after network_enter(): the same with a wire of another name. */
struct child far_host_add(const char *wire, void (*body)(int channel, int argument), int argument);

/* Gives only the far end an ADDRESS/PREFIX, and lets the child go on. */
void far_host_release(struct child far, const char *wire, const char *far_address);

/* The child stays until this, since the wire ends with it and takes our port down. */
void far_host_join(struct child far);
