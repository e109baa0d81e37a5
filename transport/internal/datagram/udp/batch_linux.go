package udp

import (
	"encoding/binary"
	"net"
	"net/netip"
	"os"
	"strconv"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/transport/internal/datagram"
)

const maxBatch = 64 // datagrams in one system call

type batches struct{ read, write batch }

// batch holds the arguments of one direction's system call, so that making it
// allocates nothing.
type batch struct {
	sync.Mutex
	headers [maxBatch]mmsghdr
	vectors [maxBatch]unix.Iovec
	names   [maxBatch]sockaddr
	zone    zone

	call  func(fd uintptr) bool
	count int // in: datagrams to move; out: datagrams moved
	errno syscall.Errno
}

// set points entry i at data.
func (b *batch) set(i int, data []byte, nameLen int) {
	b.vectors[i] = unix.Iovec{}
	if len(data) > 0 {
		b.vectors[i].Base = &data[0]
		b.vectors[i].SetLen(len(data))
	}
	b.headers[i].Msghdr = unix.Msghdr{Name: &b.names[i][0], Namelen: uint32(nameLen), Iov: &b.vectors[i], Iovlen: 1}
}

// run moves up to n entries, waiting in the netpoller for the first.
func (b *batch) run(c syscall.RawConn, trap uintptr, n int) (int, error) {
	if b.call == nil {
		b.call = func(fd uintptr) bool {
			for {
				n, errno := mmsg(trap, fd, b.headers[:b.count])
				if errno == unix.EAGAIN {
					return false
				}
				if errno != unix.EINTR {
					b.count, b.errno = n, errno
					return true
				}
			}
		}
	}
	defer clear(b.vectors[:n]) // do not keep the caller's buffers alive
	b.count = n
	var err error
	name := "recvmmsg"
	if trap == unix.SYS_RECVMMSG {
		err = c.Read(b.call)
	} else {
		name, err = "sendmmsg", c.Write(b.call)
	}
	if err != nil {
		return 0, bare(err)
	}
	if b.errno != 0 {
		return 0, os.NewSyscallError(name, b.errno)
	}
	return b.count, nil
}

// ReadBatch receives what is waiting, in one system call.
func (l *Link) ReadBatch(ps []datagram.Packet) (int, error) {
	b := &l.batches.read
	b.Lock()
	defer b.Unlock()
	ps = ps[:min(len(ps), maxBatch)]
	for i, p := range ps {
		b.set(i, p.Data[:cap(p.Data)], unix.SizeofSockaddrInet6)
	}
	n, err := b.run(l.raw, unix.SYS_RECVMMSG, len(ps))
	for i := range n {
		h := &b.headers[i]
		ps[i] = datagram.Packet{Data: ps[i].Data[:h.n], Addr: b.names[i].decode(&b.zone), Truncated: h.Flags&unix.MSG_TRUNC != 0}
	}
	return n, err
}

// WriteBatch sends every datagram, or stops at the first that fails.
func (l *Link) WriteBatch(ps []datagram.Packet) (sent int, err error) {
	b := &l.batches.write
	b.Lock()
	defer b.Unlock()
	for sent < len(ps) {
		next := ps[sent:min(len(ps), sent+maxBatch)]
		for i, p := range next {
			b.set(i, p.Data, b.names[i].encode(datagram.Unmap(p.Addr), &b.zone))
		}
		n, err := b.run(l.raw, unix.SYS_SENDMMSG, len(next))
		if err != nil {
			return sent, l.writeError(err, len(next[0].Data), datagram.Unmap(next[0].Addr))
		}
		sent += n
	}
	return sent, nil
}

// sockaddr is a sockaddr_in or a sockaddr_in6. Linux takes the first on a
// dual-stack socket too.
type sockaddr [unix.SizeofSockaddrInet6]byte

func (s *sockaddr) encode(a netip.AddrPort, z *zone) (size int) {
	*s = sockaddr{}
	binary.BigEndian.PutUint16(s[2:], a.Port())
	if a.Addr().Is4() {
		binary.NativeEndian.PutUint16(s[0:], unix.AF_INET)
		*(*[4]byte)(s[4:]) = a.Addr().As4()
		return unix.SizeofSockaddrInet4
	}
	binary.NativeEndian.PutUint16(s[0:], unix.AF_INET6)
	*(*[16]byte)(s[8:]) = a.Addr().As16()
	binary.NativeEndian.PutUint32(s[24:], z.indexOf(a.Addr().Zone()))
	return unix.SizeofSockaddrInet6
}

func (s *sockaddr) decode(z *zone) netip.AddrPort {
	port := binary.BigEndian.Uint16(s[2:])
	if binary.NativeEndian.Uint16(s[0:]) == unix.AF_INET {
		return netip.AddrPortFrom(netip.AddrFrom4([4]byte(s[4:])), port)
	}
	ip := netip.AddrFrom16([16]byte(s[8:])).Unmap()
	return netip.AddrPortFrom(ip.WithZone(z.nameOf(binary.NativeEndian.Uint32(s[24:]))), port)
}

// zone remembers the last IPv6 zone that was looked up.
type zone struct {
	name  string
	index uint32
}

func (z *zone) indexOf(name string) uint32 {
	if name == "" {
		return 0
	}
	if name != z.name {
		index, _ := strconv.Atoi(name) // an unknown name is no zone, as in package net
		if ifi, err := net.InterfaceByName(name); err == nil {
			index = ifi.Index
		}
		*z = zone{name, uint32(index)}
	}
	return z.index
}

func (z *zone) nameOf(index uint32) string {
	if index == 0 {
		return ""
	}
	if index != z.index {
		*z = zone{strconv.Itoa(int(index)), index}
		if ifi, err := net.InterfaceByIndex(int(index)); err == nil {
			z.name = ifi.Name
		}
	}
	return z.name
}
