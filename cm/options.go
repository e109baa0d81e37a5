//go:build linux

package cm

import (
	"time"

	"github.com/ringlane/ringlane/internal/abi"
	"github.com/ringlane/ringlane/internal/kernel"
)

// SetTOS sets the type of service: the DSCP and ECN byte on RoCE, and the class
// of the path asked for on InfiniBand. Call it before ResolveRoute or Listen.
func (id *ID) SetTOS(tos uint8) error {
	return id.setOption("set type of service", abi.RDMA_OPTION_ID_TOS, []byte{tos})
}

// SetReuseAddr lets ids that all set it bind one port, as long as none listens.
// Call it before Bind.
func (id *ID) SetReuseAddr(reuse bool) error {
	return id.setOption("set address reuse", abi.RDMA_OPTION_ID_REUSEADDR, cBool(reuse))
}

// SetIPv6Only says whether an id on the IPv6 wildcard leaves IPv4 alone. The
// default is the sysctl net.ipv6.bindv6only. Call it before Bind.
func (id *ID) SetIPv6Only(only bool) error {
	return id.setOption("set IPv6 only", abi.RDMA_OPTION_ID_AFONLY, cBool(only))
}

// SetACKTimeout sets how long a reliable connection waits for an acknowledgement
// before it sends again, rounded up to 4.096 µs times a power of two. On RoCE
// the request offers it to the peer too. Call it before ResolveRoute.
func (id *ID) SetACKTimeout(d time.Duration) error {
	const op = "set ACK timeout"
	code, err := ackTimeoutCode(d)
	if err != nil {
		return opError(op, Addr{}, err)
	}
	return id.setOption(op, abi.RDMA_OPTION_ID_ACK_TIMEOUT, []byte{code})
}

func (id *ID) setOption(op string, name uint32, value []byte) error {
	return id.do(op, func() error {
		err := id.use(func(file kernel.CM) error { return file.SetOption(id.handle, abi.RDMA_OPTION_ID, name, value) })
		return inOrder(err, "it is too late for this option, or it does not apply to this type of id")
	})
}

func cBool(b bool) []byte {
	if b {
		return native.AppendUint32(nil, 1)
	}
	return native.AppendUint32(nil, 0)
}

// ackTimeoutCode returns the least n for which 4.096 µs × 2^n is at least d.
// Zero would mean "wait for ever".
func ackTimeoutCode(d time.Duration) (uint8, error) {
	const unit, largest = 4096 * time.Nanosecond, 31
	for code := uint8(1); d > 0 && code <= largest; code++ {
		if unit<<code >= d {
			return code, nil
		}
	}
	return 0, invalid("the ACK timeout %v is not between 1ns and %v", d, unit<<largest)
}

// rnrDelayCode returns the code of the shortest receiver-not-ready delay that is
// at least d. In units of 10 µs the delays run 1, 2, 3, 4, 6, 8, 12, 16 and so
// on, and the longest wraps round to code 0.
func rnrDelayCode(d time.Duration) (uint8, error) {
	const unit, codes = 10 * time.Microsecond, 32
	var delay time.Duration
	for code := 1; code <= codes; code++ {
		delay = unit
		if code > 1 {
			delay = unit * time.Duration(2+code%2) << (code/2 - 1)
		}
		if d > 0 && delay >= d {
			return uint8(code % codes), nil
		}
	}
	return 0, invalid("the RNR delay %v is not between 1ns and %v", d, delay)
}
