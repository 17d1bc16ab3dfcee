/* The copy of libferrule.so inside the command. It is assembled each time the command is linked. */
	.section .rodata
	.globl ferrule_carried_start, ferrule_carried_end
	.hidden ferrule_carried_start, ferrule_carried_end
ferrule_carried_start:
	.incbin "carried.so"
ferrule_carried_end:

	.section .note.GNU-stack, "", %progbits
