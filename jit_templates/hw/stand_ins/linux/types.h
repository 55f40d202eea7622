// The NIC's big-endian words. As in Linux, they are plain integers.
#pragma once

using __be16 = unsigned short;
using __be32 = unsigned int;
using __be64 = unsigned long long;
