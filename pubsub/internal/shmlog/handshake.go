//go:build linux

package shmlog

import (
	"errors"
	"fmt"
	"io"
	"net"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/mmap"
)

// A writer and a reader share a Unix stream socket. If the reader made it, the
// reader starts with a Hello. The writer sends an Offer, with the descriptors of the
// log, the bell and a new slot. From then on each byte, either way, is a wake-up,
// and the reader's first one accepts the offer. The end of the stream tells each
// side that the other has gone.

const (
	magic     = "RLPL"
	version   = 1
	helloSize = 16
	offerSize = 48
)

// ErrUnsupported means that the peer uses another version of the format.
var ErrUnsupported = errors.New("log of an unknown version")

// Now reads the clock on which a Hello and an Offer give their times.
func Now() uint64 {
	var t unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_MONOTONIC, &t) // cannot fail for this clock
	return uint64(t.Nano())
}

// Hello is a subscriber's request for a log.
type Hello struct {
	Lossless, Replay bool
	Born             uint64 // when the subscriber was created
}

// Offer describes a log, and where its new reader starts.
type Offer struct {
	Waits     bool // the writer waits for lossless readers
	Publisher uint64
	Name      uint64
	Born      uint64 // when the publisher was created
	Start     Mark
}

func flag(on bool) byte {
	if on {
		return 1
	}
	return 0
}

func encode(flags byte, words ...uint64) []byte {
	b := append([]byte(magic), version, flags, 0, 0)
	for _, word := range words {
		b = le.AppendUint64(b, word)
	}
	return b
}

func checkPrefix(b []byte, size int) error {
	switch {
	case len(b) > len(magic) && string(b[:len(magic)]) == magic && b[len(magic)] != version:
		return ErrUnsupported
	case len(b) != size || string(b[:len(magic)]) != magic:
		return ErrCorrupt
	}
	return nil
}

// A Conn is the socket between a writer and a reader.
type Conn struct {
	*net.UnixConn
	raw syscall.RawConn
}

// NewConn takes over a connected socket.
func NewConn(c *net.UnixConn) Conn {
	raw, _ := c.SyscallConn() // fails only for a nil connection
	return Conn{c, raw}
}

// Wake sends a wake-up.
func (c Conn) Wake() { _ = c.raw.Control(sendWake) }

// Serve calls woken after wake-ups arrive, until the connection ends.
//
// It counts their bytes, and reads them only a few at a time. Each read makes the sender's
// socket writable anew, for which Go's poller would wake a thread in the sender's process.
func (c Conn) Serve(woken func()) {
	const readAt = 8
	var seen, queued uint32
	poll := []unix.PollFd{{Events: unix.POLLRDHUP}}
	news := func(fd uintptr) bool {
		poll[0].Fd = int32(fd)
		var err error
		if queued, err = unix.IoctlGetUint32(int(fd), unix.SIOCINQ); err != nil || queued > seen {
			return true
		}
		ended, _ := unix.Poll(poll, 0) // is interrupted only if it has found nothing
		return ended > 0
	}
	for b := make([]byte, 256); c.raw.Read(news) == nil && queued > seen; woken() {
		if seen = queued; seen >= readAt {
			if _, err := c.Read(b); err != nil {
				return
			}
			seen = 0
		}
	}
}

// SendHello asks for a log.
func (c Conn) SendHello(h Hello) error {
	_, err := c.Write(encode(flag(h.Lossless)|flag(h.Replay)<<1, h.Born))
	return err
}

// ReceiveHello waits for a request.
func (c Conn) ReceiveHello() (Hello, error) {
	b := make([]byte, helloSize)
	if _, err := io.ReadFull(c, b); err != nil {
		return Hello{}, err
	}
	return Hello{Lossless: b[5]&1 != 0, Replay: b[5]&2 != 0, Born: le.Uint64(b[8:])}, checkPrefix(b, helloSize)
}

// Offer hands the log to a reader, and returns that reader's slot. It does not
// block, since the socket is empty.
func (w *Writer) Offer(c Conn, o Offer) (*Slot, error) {
	file, page, err := newPage("ringlane-pubsub-slot")
	if err != nil {
		return nil, err
	}
	defer file.Close()
	s := &Slot{page, overlay[slot](page.Bytes())}
	s.slot.position.Store(o.Start.Position)
	s.slot.sequence.Store(o.Start.Sequence)
	b := encode(flag(o.Waits), o.Publisher, o.Name, o.Born, o.Start.Position, o.Start.Sequence)
	if _, _, err := c.WriteMsgUnix(b, unix.UnixRights(w.fd, w.bellFile.Fd(), file.Fd()), nil); err != nil {
		s.Close()
		if errors.Is(err, unix.ETOOMANYREFS) {
			err = fmt.Errorf("%w (stopped subscribers have left too many offers unread; raise ulimit -n)", err)
		}
		return nil, err
	}
	return s, nil
}

// ReceiveOffer waits for an offer, and maps its log. It returns io.EOF if the writer
// went away without making one.
func (c Conn) ReceiveOffer() (o Offer, r *Reader, err error) {
	const descriptors = 3
	b, control := make([]byte, offerSize), make([]byte, unix.CmsgSpace(4*descriptors))
	n, controlSize, flags, _, err := c.ReadMsgUnix(b, control)
	if err != nil {
		return o, nil, io.EOF
	}
	var files []*mmap.File
	messages, _ := unix.ParseSocketControlMessage(control[:controlSize]) // the kernel built them
	for _, m := range messages {
		fds, _ := unix.ParseUnixRights(&m)
		for _, fd := range fds {
			if file, bad := mmap.AdoptFile(fd); bad != nil {
				err = ErrCorrupt
			} else {
				defer file.Close()
				files = append(files, file)
			}
		}
	}
	if bad := checkPrefix(b[:n], offerSize); bad != nil {
		return o, nil, bad
	}
	if err == nil && len(files) < descriptors && flags&unix.MSG_CTRUNC != 0 {
		return o, nil, fmt.Errorf("receive a log: %w (raise ulimit -n)", unix.EMFILE)
	}
	if err != nil || len(files) != descriptors {
		return o, nil, ErrCorrupt
	}
	o = Offer{
		Waits: b[5]&1 != 0, Publisher: le.Uint64(b[8:]), Name: le.Uint64(b[16:]), Born: le.Uint64(b[24:]),
		Start: Mark{le.Uint64(b[32:]), le.Uint64(b[40:])},
	}
	r, err = newReader(files[0], files[1], files[2], o.Start, c.Wake)
	return o, r, err
}

func newReader(logFile, bellFile, slotFile *mmap.File, start Mark, wake func()) (*Reader, error) {
	capacity := int64(logFile.Size() - headerSize)
	if capacity < minCapacity || capacity > maxCapacity || capacity%align != 0 ||
		bellFile.Size() != pageSize || slotFile.Size() != pageSize ||
		start.Position%align != 0 || max(start.Position, start.Sequence) >= maxCounter {
		return nil, ErrCorrupt
	}
	r := &Reader{at: start, wake: wake}
	for i, file := range []*mmap.File{logFile, bellFile, slotFile} {
		access := mmap.ReadWrite
		if i == 0 {
			access = mmap.ReadOnly
		}
		m, err := mmap.Device(file.Fd(), 0, file.Size(), access)
		if err != nil {
			if r.Close(); errors.Is(err, unix.EPERM) || errors.Is(err, unix.EACCES) {
				return nil, ErrCorrupt // a page that we may not write to
			}
			return nil, err
		}
		r.mappings = append(r.mappings, m)
	}
	log := r.mappings[0].Bytes()
	r.header, r.ring = overlay[header](log), log[headerSize:]
	r.bell, r.slot = overlay[bell](r.mappings[1].Bytes()), overlay[slot](r.mappings[2].Bytes())
	return r, nil
}
