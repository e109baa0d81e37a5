//go:build linux

// Package device is the inside of the mlx5 model: the kernel's uverbs and
// rdma_cm, the driver and the card, as one loop on one thread. Package model
// runs it in a process of its own.
//
// Queue entries are decoded from the layouts of the hardware interface and
// share nothing with the provider under test. Kernel sources are cited relative
// to drivers/infiniband.
package device

import (
	"crypto/subtle"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"runtime"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/internal/abi"
	"github.com/ringlane/ringlane/internal/testing/model/wire"
)

// Config is fixed for the life of a device.
type Config struct {
	wire.Machine
	Secret string    // what a process must present before it is served
	Trace  io.Writer `json:"-"` // if not nil, gets the reason for each refusal and failed work request
}

// A doorbell is a store to memory, which wakes nobody, so the loop polls. It
// sleeps for a quarter of the time that it has been idle, within these bounds.
const (
	shortestNap = 10 * time.Microsecond
	longestNap  = 4 * time.Millisecond
)

type server struct {
	*device
	epoll, listener int
	clients         map[int]*process // by socket
	owner           *process         // the first to connect; nil before that
	in, out         [wire.MaxPacket]byte
}

// Serve runs a device for the processes that connect to listener, until the
// first of them hangs up.
func Serve(listener int, cfg Config) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if err := unix.Prctl(unix.PR_SET_TIMERSLACK, uintptr(time.Microsecond), 0, 0, 0); err != nil {
		return err
	}
	epoll, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return err
	}
	defer unix.Close(epoll)
	s := &server{device: newDevice(cfg), epoll: epoll, listener: listener, clients: map[int]*process{}}
	if err := s.watch(listener); err != nil {
		return err
	}
	events := make([]unix.EpollEvent, 64)
	lastWork := time.Now()
	for s.owner == nil || !s.owner.gone {
		if s.step(false) {
			lastWork = s.now
		} else if !s.nap(s.now.Sub(lastWork)) {
			continue
		}
		n, err := unix.EpollWait(epoll, events, 0)
		if err != nil && !errors.Is(err, unix.EINTR) {
			return err
		}
		for _, e := range events[:max(n, 0)] {
			lastWork = s.now
			if int(e.Fd) != listener {
				s.answer(s.clients[int(e.Fd)])
			} else if err := s.accept(); err != nil {
				return err
			}
		}
	}
	return nil
}

// nap waits until it is time to look for doorbells again, and reports whether a call came first.
func (s *server) nap(idle time.Duration) bool {
	d := time.Hour // nothing can be rung
	if s.counts.Live.CQs > 0 {
		d = min(max(idle/4, shortestNap), longestNap)
	}
	if len(s.timers) > 0 {
		d = min(d, max(s.timers[0].at.Sub(s.now), 0))
	}
	return readable(s.epoll, d)
}

func (s *server) watch(fd int) error {
	return unix.EpollCtl(s.epoll, unix.EPOLL_CTL_ADD, fd, &unix.EpollEvent{Events: unix.EPOLLIN, Fd: int32(fd)})
}

func (s *server) accept() error {
	fd, _, err := unix.Accept4(s.listener, unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK)
	if err != nil {
		return err
	}
	cred, err := unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED)
	if err != nil {
		return errors.Join(err, unix.Close(fd))
	}
	p := &process{dev: s.device, socket: fd, pid: int(cred.Pid)}
	s.clients[fd] = p
	if s.owner == nil {
		s.owner = p
	}
	return s.watch(fd)
}

// hangUp does what the kernel does when a process exits.
func (s *server) hangUp(p *process) {
	p.gone = true
	for _, f := range p.files.all() {
		f.close()
	}
	delete(s.clients, p.socket)
	unix.Close(p.socket)
}

// A call is a request being answered.
type call struct {
	wire.Request
	in, out [2][]byte // core and driver data
	value   uint64
	delay   time.Duration
	attach  int // a descriptor to send with the reply, or -1
}

func (s *server) answer(p *process) {
	n, err := unix.Read(p.socket, s.in[:])
	if errors.Is(err, unix.EAGAIN) || errors.Is(err, unix.EINTR) {
		return
	}
	c := call{Request: abi.Decode[wire.Request](s.in[:max(n, 0)]), attach: -1}
	var reply wire.Reply
	header, replyHeader := len(abi.Bytes(&c.Request)), len(abi.Bytes(&reply))
	size := replyHeader + int(c.Out[0]) + int(c.Out[1])
	if n != header+int(c.In[0])+int(c.In[1]) || size > len(s.out) {
		s.hangUp(p)
		return
	}
	clear(s.out[:size])
	c.in = split(s.in[header:n], c.In[0])
	c.out = split(s.out[replyHeader:size], c.Out[0])

	if err := s.dispatch(p, &c); err != nil {
		errno, _ := errors.AsType[unix.Errno](err)
		reply.Errno, size = uint64(errno), replyHeader
		if errno != unix.EAGAIN {
			s.tracef("process %d, call %d, command %d: %v", p.pid, c.Op, c.Args[0], err)
		}
	}
	reply.Value, reply.Delay = c.value, uint64(c.delay)
	copy(s.out[:], abi.Bytes(&reply))
	var rights []byte
	if c.attach >= 0 {
		defer unix.Close(c.attach)
		rights = unix.UnixRights(c.attach)
	}
	if unix.Sendmsg(p.socket, s.out[:size], rights, nil, unix.MSG_NOSIGNAL) != nil {
		s.hangUp(p)
	}
}

func split(b []byte, at uint32) [2][]byte { return [2][]byte{b[:at:at], b[at:]} }

func (s *server) dispatch(p *process, c *call) error {
	if !p.welcome {
		p.welcome = c.Op == wire.Hello && subtle.ConstantTimeCompare(c.in[0], []byte(s.cfg.Secret)) == 1
		if !p.welcome {
			return refuse(unix.EACCES, "wrong secret")
		}
		c.value = uint64(unix.Getpid())
		machine, err := json.Marshal(s.cfg.Machine)
		copy(c.out[0], machine)
		return err
	}
	if c.Op != wire.ReadEvent {
		s.step(true) // a card sees a doorbell before the system call that follows it
	}
	switch c.Op {
	case wire.Devices:
		s.listCards(c)
	case wire.OpenVerbs:
		card, err := s.card(c.Args[0])
		if err != nil || !card.present {
			return refuse(unix.ENOENT, "the device has been removed")
		}
		c.value = uint64(p.files.add(s.openContext(p, card)))
	case wire.OpenCM:
		c.value = uint64(p.files.add(s.openChannel(p)))
	case wire.GetCounts:
		copy(c.out[0], abi.Bytes(&s.counts))
	case wire.TakeFaults:
		c.value = uint64(copy(c.out[0], s.faults))
		s.faults = nil
	case wire.SetLocked:
		s.lockLimit = int64(c.Args[0])
	case wire.SetDelay:
		s.commandDelay = time.Duration(c.Args[0])
	case wire.LoseRequests:
		s.requestsToLose = int(c.Args[0])
	case wire.ChangeCard:
		card, err := s.card(c.Args[0])
		if err != nil {
			return err
		}
		addr, _ := netip.AddrFromSlice(c.in[0])
		card.change(wire.Change(c.Args[1]), addr)
	case wire.ListQPs:
		s.listQPs(c)
	case wire.FailQP:
		if q := s.qps[uint32(c.Args[0])]; q != nil {
			q.failWith(eventQPFatal)
		}
	case wire.SilenceQP:
		if q := s.qps[uint32(c.Args[0])]; q != nil {
			q.silent = c.Args[1] != 0
		}
	default:
		f := p.files.get(c.File)
		if f == nil {
			return refuse(unix.EBADF, "no file %d", c.File)
		}
		if c.Op == wire.Close {
			p.files.remove(c.File)
			f.close()
			return nil
		}
		return f.serve(c)
	}
	return nil
}

// A file is what a descriptor would refer to: a uverbs context, an rdma_cm
// channel or an event queue.
type file interface {
	serve(c *call) error
	close()
}

// refuse makes the error for a call. The caller gets only the number, as from the kernel.
func refuse(errno unix.Errno, format string, args ...any) error {
	return fmt.Errorf("%s: %w", fmt.Sprintf(format, args...), errno)
}

// none is the reply of a command that has none.
type none struct{}

// run decodes a command's request, calls f and encodes its reply.
func run[Req, Resp any](c *call, f func(Req) (Resp, error)) error {
	var req Req
	var resp Resp
	if len(c.in[0]) < len(abi.Bytes(&req)) || len(c.out[0]) < len(abi.Bytes(&resp)) {
		return refuse(unix.ENOSPC, "request or reply shorter than %T or %T", req, resp)
	}
	resp, err := f(abi.Decode[Req](c.in[0]))
	copy(c.out[0], abi.Bytes(&resp))
	return err
}

// runDriver is run for commands that also exchange driver data.
func runDriver[Req, Resp any](c *call, f func(Req, *call) (Resp, error)) error {
	return run(c, func(req Req) (Resp, error) { return f(req, c) })
}
