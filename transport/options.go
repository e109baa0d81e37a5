package transport

import (
	"cmp"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/ringlane/ringlane/internal/units"
	"github.com/ringlane/ringlane/transport/internal/connect"
	"github.com/ringlane/ringlane/transport/internal/link"
	"github.com/ringlane/ringlane/transport/internal/reason"
)

// A WaitMode is how a blocked Read or Write on a fast link passes the time.
type WaitMode uint8

// The wait modes. The zero value stands for RINGLANE_WAIT, or else WaitAdaptive.
const (
	// WaitAdaptive spins while that has been costing less than a sleep, and
	// otherwise sleeps. It respects the CPU quota and costs nothing when idle.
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

// Options are the settings that a [Dialer] and a [ListenConfig] share. A field
// with its zero value takes the environment variable named there, or else the default.
type Options struct {
	// Links limits the links that a "tcp" network may use. If it leaves out
	// LinkTCP, a connection gets a fast link for life, or an error.
	// RINGLANE_LINKS, a list such as "shm,tcp", limits every network in addition to this.
	Links []Link

	// FixedLink keeps a connection on the link that it starts on
	// (RINGLANE_FIXED_LINK). It is not promoted or evicted later, and if its fast
	// link fails it ends with a reset. Setting it on either end is enough.
	FixedLink bool

	// Wait is how blocked calls wait (RINGLANE_WAIT: adaptive, busy or sleep).
	Wait WaitMode

	// PollCores lists the cores for the pollers of [WaitBusy]
	// (RINGLANE_POLL_CORES, such as "2,3" or "2-3"). By default there is one
	// poller, on the last core near the device that the process may use.
	PollCores []int

	// RingSize is the size of a fast link's buffer for each direction
	// (RINGLANE_RING_SIZE): a power of two from [MinRingSize] to [MaxRingSize].
	// On shm the dialer's setting counts, and the default is 1 MiB. On rdma it is
	// an upper bound: by default rings start at 256 KiB, grow to 4 MiB for a busy
	// stream, and are smaller where locked memory is short.
	RingSize int

	// HandshakeTimeout is how long [Conn.Link] and [Conn.Fallback] wait for a fast
	// link that is being set up (RINGLANE_HANDSHAKE_TIMEOUT; by default 500 ms).
	// The set-up itself is given up after four times as long. The connection
	// works over TCP meanwhile.
	HandshakeTimeout time.Duration

	// Fabric lists the network interfaces, RDMA devices and IP prefixes on which
	// RDMA may run, whatever address was dialed (RINGLANE_FABRIC, such as
	// "net1,mlx5_1,192.168.8.0/24"). Both ends need it. The bytes then pass by
	// whatever lies on the way to the dialed address, such as an encrypting
	// overlay. By default RDMA goes only to the dialed address itself.
	Fabric []string

	// Dir is a directory in which processes of one host meet for shared memory,
	// though they are in different network namespaces (RINGLANE_DIR). Both ends
	// need it, and each must be able to write to it.
	Dir string

	// LockedMemory is the most bytes that this process's RDMA streams may pin
	// (RINGLANE_LOCKED_MEMORY). The default is three quarters of the process's
	// limit, and at most 256 MiB.
	LockedMemory int

	// TrafficClass is the type-of-service byte of RDMA packets, which is four
	// times the DSCP (RINGLANE_TRAFFIC_CLASS). Set it on a fabric that is lossless
	// for one DSCP only. The default is the host's. Give both ends the same value: a
	// queue pair takes that of the end which opens it, in both directions. The dialer
	// opens a stream's, and either end those of packages message and transfer.
	TrafficClass uint8

	// StrictOrdering turns off PCIe relaxed ordering for RDMA rings
	// (RINGLANE_STRICT_ORDERING). Most hosts are faster with it, and a few slower.
	StrictOrdering bool

	// OldSHMFromAnyone lets a "tcp" listener take the first release's shared-memory
	// handshake from every local user (RINGLANE_OLD_SHM_FROM_ANYONE). That
	// handshake passes no firewall, so by default it is taken only from the
	// listener's own user and from root.
	OldSHMFromAnyone bool
}

func invalid(cause, fix string, args ...any) error {
	return fmt.Errorf("%s: %w (%s)", fmt.Sprintf(cause, args...), syscall.EINVAL, fix)
}

// belongsToNet reports whether a network is one of package net's that has no faster link.
func belongsToNet(network string) bool {
	base, _, _ := strings.Cut(network, ":")
	return slices.Contains([]string{"udp", "udp4", "udp6", "unix", "unixgram", "unixpacket", "ip", "ip4", "ip6"}, base)
}

// settle checks the options and completes them for one network.
func (o Options) settle(network string) (*connect.Settings, error) {
	s := &connect.Settings{Network: network, TCP: "tcp"}
	links := o.Links
	switch network {
	case "tcp", "tcp4", "tcp6":
		if s.TCP = network; len(links) == 0 {
			links = []Link{LinkTCP, LinkSHM, LinkRDMA}
		}
	case "shm":
		links = []Link{LinkSHM}
	case "rdma":
		links = []Link{LinkRDMA}
	default:
		return nil, fmt.Errorf("%w (use tcp, tcp4, tcp6, shm or rdma)", net.UnknownNetworkError(network))
	}
	var err error
	if s.Allowed, err = allow(links); err != nil {
		return nil, err
	}
	if err := cmp.Or(o.readEnvironment(), o.check()); err != nil {
		return nil, err
	}
	s.Lane = link.Options{Wait: waitModes[o.Wait], Cores: o.PollCores, TrafficClass: o.TrafficClass, StrictOrdering: o.StrictOrdering}
	s.RingSize, s.HandshakeTimeout = o.RingSize, min(cmp.Or(o.HandshakeTimeout, defaultHandshakeTimeout), time.Hour)
	s.FixedLink, s.Fabric, s.Dir = o.FixedLink, parseFabric(o.Fabric), o.Dir
	s.LockedMemory, s.OldSHMFromAnyone = int64(o.LockedMemory), o.OldSHMFromAnyone
	return s, s.CheckCores()
}

var waitModes = [...]link.WaitMode{0: link.WaitAdaptive, WaitAdaptive: link.WaitAdaptive, WaitBusy: link.WaitBusy, WaitSleep: link.WaitSleep}

func (o *Options) check() error {
	switch size := o.RingSize; {
	case size != 0 && (size < MinRingSize || size > MaxRingSize || size&(size-1) != 0):
		return invalid("RingSize %d", "use a power of two from 32 KiB to 64 MiB", size)
	case o.Wait > WaitSleep:
		return invalid("wait mode %d", "use WaitAdaptive, WaitBusy or WaitSleep", o.Wait)
	case o.HandshakeTimeout < 0:
		return invalid("handshake timeout %v", "use a positive duration", o.HandshakeTimeout)
	case o.LockedMemory < 0:
		return invalid("LockedMemory %d", "use 0 for the default, or a positive size", o.LockedMemory)
	}
	return nil
}

// allow permits those of the links that the environment does too.
func allow(links []Link) (allowed [link.Kinds]bool, err error) {
	var permitted []string
	if err := fromEnv(&permitted, true, "RINGLANE_LINKS", parseLinks); err != nil {
		return allowed, err
	}
	for _, l := range links {
		if l >= linkCount {
			return allowed, invalid("unknown %v", "use LinkSHM, LinkRDMA or LinkTCP", l)
		}
		allowed[l] = permitted == nil || slices.Contains(permitted, l.String())
	}
	if allowed == [link.Kinds]bool{} {
		return allowed, linkError(links[0], reason.New(reason.Disabled, "RINGLANE_LINKS=%q rules it out (add it there)", os.Getenv("RINGLANE_LINKS")))
	}
	return allowed, nil
}

// fromEnv sets an option from its variable, if the option is unset.
func fromEnv[T any](option *T, unset bool, name string, parse func(string) (T, error)) error {
	if !unset {
		return nil
	}
	if err := units.Env(option, name, parse); err != nil {
		return fmt.Errorf("%w: %w", err, syscall.EINVAL)
	}
	return nil
}

func (o *Options) readEnvironment() error {
	return cmp.Or(
		fromEnv(&o.FixedLink, !o.FixedLink, "RINGLANE_FIXED_LINK", units.ParseBool),
		fromEnv(&o.Wait, o.Wait == 0, "RINGLANE_WAIT", parseWait),
		fromEnv(&o.PollCores, len(o.PollCores) == 0, "RINGLANE_POLL_CORES", units.ParseCores),
		fromEnv(&o.RingSize, o.RingSize == 0, "RINGLANE_RING_SIZE", units.ParsePowerOfTwo),
		fromEnv(&o.HandshakeTimeout, o.HandshakeTimeout == 0, "RINGLANE_HANDSHAKE_TIMEOUT", units.ParseDuration),
		fromEnv(&o.Fabric, len(o.Fabric) == 0, "RINGLANE_FABRIC", func(s string) ([]string, error) { return []string{s}, nil }),
		fromEnv(&o.Dir, o.Dir == "", "RINGLANE_DIR", func(s string) (string, error) { return units.Clean(s), nil }),
		fromEnv(&o.LockedMemory, o.LockedMemory == 0, "RINGLANE_LOCKED_MEMORY", units.ParseSize),
		fromEnv(&o.TrafficClass, o.TrafficClass == 0, "RINGLANE_TRAFFIC_CLASS", parseTrafficClass),
		fromEnv(&o.StrictOrdering, !o.StrictOrdering, "RINGLANE_STRICT_ORDERING", units.ParseBool),
		fromEnv(&o.OldSHMFromAnyone, !o.OldSHMFromAnyone, "RINGLANE_OLD_SHM_FROM_ANYONE", units.ParseBool),
	)
}

func parseLinks(s string) ([]string, error) {
	names, err := units.ParseNames(s, "shm", "rdma", "tcp")
	if err != nil {
		return nil, fmt.Errorf("%w (list shm, rdma or tcp with commas, or write all)", err)
	}
	return names, nil
}

func parseWait(s string) (WaitMode, error) {
	names := []string{"adaptive", "busy", "sleep"}
	name, err := units.ParseName(s, names...)
	return WaitAdaptive + WaitMode(slices.Index(names, name)), err
}

func parseTrafficClass(s string) (uint8, error) {
	digits, base := strings.ToLower(units.Clean(s)), 10
	if hex, ok := strings.CutPrefix(digits, "0x"); ok {
		digits, base = hex, 16
	}
	class, err := strconv.ParseUint(digits, base, 8)
	if err != nil {
		return 0, fmt.Errorf("%q is not a traffic class (use a number from 0 to 255, four times the DSCP)", s)
	}
	return uint8(class), nil
}

// parseFabric takes what is not an address or a prefix for a name. One that names
// nothing is no error: connections stay on TCP, and say why.
func parseFabric(list []string) (f connect.Fabric) {
	for _, element := range list {
		for _, word := range units.Fields(element) {
			if prefix, err := netip.ParsePrefix(word); err == nil {
				f.Prefixes = append(f.Prefixes, prefix.Masked())
			} else if ip, err := netip.ParseAddr(word); err == nil {
				f.Prefixes = append(f.Prefixes, netip.PrefixFrom(ip.Unmap(), ip.Unmap().BitLen()))
			} else {
				f.Names = append(f.Names, word)
			}
		}
	}
	return f
}
