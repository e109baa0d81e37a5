package transport

import (
	"fmt"
	"net"
	"os"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/ringlane/ringlane/transport/internal/reason"
)

// A WaitMode is how a blocked Read or Write on a fast link passes the time.
type WaitMode uint8

// The wait modes. The zero value stands for RINGLANE_WAIT, or else WaitAdaptive.
const (
	// WaitAdaptive spins for up to 200 µs while that has been paying, and then
	// sleeps. It respects the CPU quota and costs nothing when idle.
	WaitAdaptive WaitMode = iota + 1
	// WaitBusy never sleeps in the kernel: after spinning, a caller leaves its
	// wait to a poller locked to one of [Options.PollCores]. A poller uses
	// its whole core while any call is blocked, so it needs a spare one.
	WaitBusy
	// WaitSleep never spins.
	WaitSleep
)

// The limits of [Options.RingSize].
const (
	MinRingSize = 32 << 10
	MaxRingSize = 64 << 20
)

const defaultHandshakeTimeout = 500 * time.Millisecond

// Options are the settings that a [Dialer] and a [ListenConfig] share. The zero
// value of each field gives the environment variable named there, or the default.
type Options struct {
	// Links limits the links that a "tcp" network may use. RINGLANE_LINKS, a
	// list such as "shm,tcp", limits every network, in addition to this.
	Links []Link

	// Wait is how blocked calls wait (RINGLANE_WAIT: adaptive, busy or sleep).
	Wait WaitMode

	// PollCores lists the cores for the pollers of [WaitBusy]
	// (RINGLANE_POLL_CORES, such as "2,3"). By default there is one poller, on
	// the last core near the device that the process may use.
	PollCores []int

	// RingSize is the bytes buffered in each direction: a power of two from
	// [MinRingSize] to [MaxRingSize]. On shm the dialer's setting counts, and
	// the default is 1 MiB. On rdma it is an upper bound, of at most 2 MiB:
	// rings shrink as locked memory runs low.
	RingSize int

	// HandshakeTimeout is how long a dial that could fall back to TCP waits for
	// each answer over RDMA (RINGLANE_HANDSHAKE_TIMEOUT; by default 500 ms). A
	// local listener, which is known to exist, gets four times as long.
	HandshakeTimeout time.Duration
}

// settings are Options checked and completed for one network.
type settings struct {
	Options
	network string // as the caller named it
	tcp     string // the network of the TCP socket
	allowed [linkCount]bool
}

func invalid(cause, cure string, args ...any) error {
	return fmt.Errorf("%s: %w (%s)", fmt.Sprintf(cause, args...), syscall.EINVAL, cure)
}

func (o *Options) settle(network string) (*settings, error) {
	s := &settings{Options: *o, network: network, tcp: "tcp"}
	links := o.Links
	switch network {
	case "tcp", "tcp4", "tcp6":
		if s.tcp = network; len(links) == 0 {
			links = []Link{LinkTCP, LinkSHM, LinkRDMA}
		}
	case "shm":
		links = []Link{LinkSHM}
	case "rdma":
		links = []Link{LinkRDMA}
	default:
		return nil, fmt.Errorf("%w (use tcp, tcp4, tcp6, shm or rdma)", net.UnknownNetworkError(network))
	}
	if err := s.allow(links); err != nil {
		return nil, err
	}
	if err := s.readEnvironment(); err != nil {
		return nil, err
	}
	switch size := s.RingSize; {
	case size != 0 && (size < MinRingSize || size > MaxRingSize || size&(size-1) != 0):
		return nil, invalid("RingSize %d", "use a power of two from 32 KiB to 64 MiB", size)
	case s.Wait > WaitSleep:
		return nil, invalid("wait mode %d", "use WaitAdaptive, WaitBusy or WaitSleep", s.Wait)
	case s.HandshakeTimeout < 0:
		return nil, invalid("handshake timeout %v", "use a positive duration", s.HandshakeTimeout)
	}
	return s, s.checkCores()
}

// allow permits those of the links that the environment does too.
func (s *settings) allow(links []Link) error {
	var permitted [linkCount]bool
	text := strings.TrimSpace(os.Getenv("RINGLANE_LINKS"))
	for name := range strings.FieldsFuncSeq(strings.ToLower(text), isSeparator) {
		var link Link
		if err := link.UnmarshalText([]byte(name)); err != nil {
			return fmt.Errorf("RINGLANE_LINKS: %w", err)
		}
		permitted[link] = true
	}
	for _, link := range links {
		if link >= linkCount {
			return invalid("unknown %v", "use LinkSHM, LinkRDMA or LinkTCP", link)
		}
		s.allowed[link] = text == "" || permitted[link]
	}
	if s.allowed == [linkCount]bool{} {
		return linkError(links[0], reason.New(reason.Disabled, "RINGLANE_LINKS=%q rules it out (add it there)", text))
	}
	return nil
}

func isSeparator(r rune) bool { return r == ',' || r == ' ' }

func (s *settings) readEnvironment() (err error) {
	if s.Wait == 0 {
		switch text := os.Getenv("RINGLANE_WAIT"); strings.ToLower(strings.TrimSpace(text)) {
		case "", "adaptive":
			s.Wait = WaitAdaptive
		case "busy":
			s.Wait = WaitBusy
		case "sleep":
			s.Wait = WaitSleep
		default:
			return invalid("RINGLANE_WAIT=%q", "use adaptive, busy or sleep", text)
		}
	}
	if len(s.PollCores) == 0 {
		s.PollCores = nil
		for text := range strings.FieldsFuncSeq(os.Getenv("RINGLANE_POLL_CORES"), isSeparator) {
			core, err := strconv.Atoi(text)
			if err != nil {
				return invalid("RINGLANE_POLL_CORES has %q", "list core numbers, such as 2,3", text)
			}
			s.PollCores = append(s.PollCores, core)
		}
	}
	if s.HandshakeTimeout == 0 {
		s.HandshakeTimeout = defaultHandshakeTimeout
		if text := strings.TrimSpace(os.Getenv("RINGLANE_HANDSHAKE_TIMEOUT")); text != "" {
			if s.HandshakeTimeout, err = time.ParseDuration(text); err != nil || s.HandshakeTimeout <= 0 {
				return invalid("RINGLANE_HANDSHAKE_TIMEOUT=%q", "use a positive duration with a unit, such as 250ms", text)
			}
		}
	}
	return nil
}

var errDisabled = reason.New(reason.Disabled, "turned off (add it to Options.Links and RINGLANE_LINKS, or leave those unset)")
