// The codes that the GIN backends return, with Linux's values.
#pragma once

#define EIO 5
#define EBUSY 16
#define EINVAL 22
