//go:build linux

package transport_test

import (
	"encoding/binary"
	"errors"
	"net"
	"net/netip"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/transport"
)

func (r packetRig) messages() {
	a, b := r.listen(), r.listen()
	_, _, err := a.WriteMsgUDP([]byte("message"), nil, b.LocalAddr().(*net.UDPAddr))
	r.check(err)
	short := make([]byte, 4)
	n, _, flags, from, err := b.ReadMsgUDP(short, nil)
	if string(short[:n]) != "mess" || flags != syscall.MSG_TRUNC || from.AddrPort() != packetAddr(a) || b.Stats().Truncated != 1 {
		r.Errorf("read %q with flags %#x from %v: %v", short[:n], flags, from, err)
	}
	_, err = a.Write(short)
	r.fails(err, syscall.EINVAL)
	if err = errors.Join(a.SetReadBuffer(1<<16), a.SetWriteBuffer(1<<16)); errors.Is(err, errors.ErrUnsupported) != (r.network == "ud") {
		r.Errorf("setting the buffers: %v", err)
	}

	to := b.LocalAddr().(*net.UDPAddr)
	segments := controlMessage(unix.IPPROTO_UDP, unix.UDP_SEGMENT, binary.NativeEndian.AppendUint16(nil, 3))
	_, _, err = a.WriteMsgUDP([]byte("onetwo3"), append(segments, controlMessage(unix.IPPROTO_IP, unix.IP_TOS, []byte{2})...), to)
	r.check(err)
	for _, want := range []string{"one", "two", "3"} {
		r.expect(b, want)
	}
	if r.network == "ud" {
		_, _, err = a.WriteMsgUDP(short, controlMessage(unix.IPPROTO_IP, unix.IP_TTL, []byte{1, 0, 0, 0}), to)
		r.fails(err, errors.ErrUnsupported)
	}
}

func controlMessage(level, kind int32, data []byte) []byte {
	h := unix.Cmsghdr{Level: level, Type: kind}
	h.SetLen(unix.CmsgLen(len(data)))
	b := make([]byte, unix.CmsgSpace(len(data)))
	copy(b[must(binary.Encode(b, binary.NativeEndian, h)):], data)
	return b
}

// rawRead receives as a library does that makes its own system calls.
func rawRead(raw syscall.RawConn) (data string, from *net.UDPAddr, err error) {
	b := make([]byte, 100)
	err = raw.Read(func(fd uintptr) bool {
		n, name, err := unix.Recvfrom(int(fd), b, 0)
		switch name := name.(type) {
		case *unix.SockaddrInet4:
			data, from = string(b[:n]), &net.UDPAddr{IP: name.Addr[:], Port: name.Port}
		case *unix.SockaddrInet6:
			data, from = string(b[:n]), &net.UDPAddr{IP: name.Addr[:], Port: name.Port}
		}
		return !errors.Is(err, unix.EAGAIN)
	})
	return data, from, err
}

func (r packetRig) rawSocket() {
	if r.network == "ud" && !hasIPv6Loopback() {
		r.Skip("the stand-in socket needs IPv6 on lo")
	}
	c := r.listen()
	raw, err := c.SyscallConn()
	r.check(err)
	shown := r.ip
	if r.network == "ud" && r.ip.Is4() {
		shown = netip.MustParseAddr("64:ff9b::" + r.ip.String())
	}
	exchange := func(peer *transport.PacketConn) *net.UDPAddr {
		r.send(peer, "question", packetAddr(c))
		data, from, err := rawRead(raw)
		if err != nil || data != "question" || from.AddrPort().Addr().Unmap() != shown {
			r.Fatalf("read %q from %v: %v", data, from, err)
		}
		_, _, err = c.WriteMsgUDP([]byte("answer"), nil, from)
		r.check(err)
		r.expect(peer, "answer")
		return from
	}
	peer := r.listen()
	for range 20 { // until the peer's port is one that no other program has on UDP
		if exchange(peer).Port == int(packetAddr(peer).Port()) {
			break
		}
		peer = r.listen()
	}
	if r.network == "ud" {
		if err := raw.Write(nil); !errors.Is(err, errors.ErrUnsupported) {
			r.Errorf("a raw write: %v", err)
		}
		// A sender whose port is taken on UDP is answered all the same.
		blocked := r.listen()
		if taken, err := net.ListenUDP("udp6", &net.UDPAddr{IP: net.IPv6loopback, Port: int(packetAddr(blocked).Port())}); err == nil {
			defer taken.Close()
		}
		exchange(blocked)
		exchange(blocked)
	}
	if from := exchange(peer); from.Port != int(packetAddr(peer).Port()) {
		r.Errorf("a datagram of %v came from %v", packetAddr(peer), from)
	}

	r.check(c.SetReadDeadline(time.Now()))
	if _, _, err := rawRead(raw); !errors.Is(err, os.ErrDeadlineExceeded) {
		r.Errorf("past the deadline: %v", err)
	}
	r.check(c.SetReadDeadline(time.Time{}))
	go c.Close()
	if _, _, err := rawRead(raw); !errors.Is(err, net.ErrClosed) {
		r.Errorf("at Close: %v", err)
	}
}
