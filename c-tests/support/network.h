/* Network namespaces and interfaces that a case makes for itself. These need root. */
#pragma once

#include <sys/types.h>

#include "outside.h"

/* Moves to a new namespace, whose interfaces all become devices. Call it before listing them. */
void network_enter(void);

/* Makes a veth pair of NAME and NAME-far, with no address. The far end goes to the namespace of
 * the process `far`, or stays if that is 0. The ends that are here are set up. */
void veth_add(const char *name, pid_t far);

/* Adds ADDRESS/PREFIX, which can be used at once. */
void address_add(const char *name, const char *address);

/* Repeats a command until it succeeds. */
void shell_until(const char *command);

/* Waits until the kernel calls the interface running. */
void await_running(const char *name);
