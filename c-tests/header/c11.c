/* The header in strict C11, without the feature macro that the other tests define. */
#include "layout.h"

int main(void)
{
	return ibv_ah_to_ah_ex(NULL) != NULL;
}
