//go:build linux

package cm

import (
	"net/netip"
	"testing"
	"time"

	"github.com/ringlane/ringlane/internal/abi"
	"github.com/ringlane/ringlane/verbs"
)

func TestTimerCodes(t *testing.T) {
	const µs = time.Microsecond
	for d, want := range map[time.Duration]uint8{
		1: 1, 10 * µs: 1, 11 * µs: 2, 30 * µs: 3, 40 * µs: 4, 60 * µs: 5, 640 * µs: 12, 641 * µs: 13,
		1280 * µs: 14, 491520 * µs: 31, 491521 * µs: 0, 655360 * µs: 0,
	} {
		if got, err := rnrDelayCode(d); got != want || err != nil {
			t.Errorf("RNR delay %v: code %d, %v; want %d", d, got, err, want)
		}
	}
	for d, want := range map[time.Duration]uint8{1: 1, 8192: 1, 8193: 2, 67 * time.Millisecond: 14, 2 * time.Hour: 31} {
		if got, err := ackTimeoutCode(d); got != want || err != nil {
			t.Errorf("ACK timeout %v: code %d, %v; want %d", d, got, err, want)
		}
	}
	if code, err := ackTimeoutCode(3 * time.Hour); err == nil {
		t.Errorf("three hours became code %d", code)
	}
}

func FuzzAddr(f *testing.F) {
	for _, a := range []Addr{
		IP(netip.MustParseAddrPort("192.0.2.1:80")),
		IP(netip.MustParseAddrPort("[::ffff:192.0.2.1]:80")),
		IP(netip.MustParseAddrPort("[2001:db8::1]:443")),
		IP(netip.MustParseAddrPort("[fe80::1%lo]:1")),
		IB(IBAddr{GID: verbs.GID{1}, PKey: 2, FlowInfo: 3, ServiceID: 4, ServiceIDMask: 5, ScopeID: 6}),
	} {
		var b sockaddr
		if _, err := a.encode(&b); err != nil || decodeAddr(&b) != a {
			f.Errorf("%v became %v, %v", a, decodeAddr(&b), err)
		}
		f.Add(b[:sizeofSockaddrIB])
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		in := abi.Decode[sockaddr](data)
		var out sockaddr
		a := decodeAddr(&in)
		if _, err := a.encode(&out); err == nil && decodeAddr(&out).String() != a.String() {
			t.Errorf("%v became %v", a, decodeAddr(&out))
		}
	})
}

func FuzzEventParameters(f *testing.F) {
	f.Add(uint8(EventRejected), int32(28), []byte{264: 148}, false)
	f.Add(uint8(EventUnreachable), int32(-1<<31), []byte{296: 255}, true)
	f.Fuzz(func(t *testing.T, kind uint8, status int32, param []byte, datagram bool) {
		id := &ID{qpType: verbs.RC}
		if datagram {
			id.qpType = verbs.UD
		}
		peer := id.decodePeer(&abi.UCMEventResp{Param: abi.Decode[abi.UCMEventRespParam](param)})
		if err := connectError(EventType(kind), status, peer.PrivateData); err == nil || err.Error() == "" {
			t.Errorf("%v with status %d is no error", EventType(kind), status)
		}
	})
}
