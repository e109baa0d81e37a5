package transport

import (
	"strconv"

	"github.com/ringlane/ringlane/transport/internal/reason"
)

// A Link is what carries a connection's bytes.
type Link uint8

// The links.
const (
	LinkTCP  Link = iota // the kernel's TCP
	LinkSHM              // memory shared by two processes on one host
	LinkRDMA             // RDMA writes into the peer's memory
	linkCount
)

var linkNames = [linkCount]string{LinkTCP: "tcp", LinkSHM: "shm", LinkRDMA: "rdma"}

// String returns "tcp", "shm" or "rdma".
func (l Link) String() string {
	if l >= linkCount {
		return "link(" + strconv.Itoa(int(l)) + ")"
	}
	return linkNames[l]
}

// MarshalText returns the link's name.
func (l Link) MarshalText() ([]byte, error) { return []byte(l.String()), nil }

// UnmarshalText sets the link from its name.
func (l *Link) UnmarshalText(text []byte) error {
	for link, name := range linkNames {
		if name == string(text) {
			*l = Link(link)
			return nil
		}
	}
	return invalid("unknown link %q", "use shm, rdma or tcp", text)
}

// A Reason is the class of a [LinkError]. Later releases may add reasons.
type Reason string

// The reasons.
const (
	// ReasonDisabled: the options or RINGLANE_LINKS rule the link out.
	ReasonDisabled = Reason(reason.Disabled)
	// ReasonUnsupported: the system, the device or a dial option does not allow it.
	ReasonUnsupported = Reason(reason.Unsupported)
	// ReasonRoute: the link does not reach that address.
	ReasonRoute = Reason(reason.Route)
	// ReasonNoDevice: this host has no usable RDMA device.
	ReasonNoDevice = Reason(reason.NoDevice)
	// ReasonPermission: this process may not use the device or a system call.
	ReasonPermission = Reason(reason.Permission)
	// ReasonLockedMemory: this process may not pin enough memory.
	ReasonLockedMemory = Reason(reason.LockedMemory)
	// ReasonLimit: one side is out of descriptors, mappings, queue pairs or backlog.
	ReasonLimit = Reason(reason.Limit)
	// ReasonPeer: the peer does not offer the link.
	ReasonPeer = Reason(reason.Peer)
	// ReasonVersion: the peer speaks another version of the protocol.
	ReasonVersion = Reason(reason.Version)
	// ReasonUntrusted: what answered could not be shown to own the TCP port.
	ReasonUntrusted = Reason(reason.Untrusted)
	// ReasonTimeout: the peer did not answer in time.
	ReasonTimeout = Reason(reason.Timeout)
	// ReasonSelfTest: the RDMA device failed its loopback test.
	ReasonSelfTest = Reason(reason.SelfTest)
	// ReasonFailed: anything else.
	ReasonFailed = Reason(reason.Failed)
)

// A LinkError says why a link could not be used, and how to cure that.
type LinkError struct {
	Link   Link
	Reason Reason
	Err    error
}

func linkError(link Link, err error) *LinkError {
	return &LinkError{Link: link, Reason: Reason(reason.KindOf(err)), Err: err}
}

// Error returns the link's name, the cause and the cure.
func (e *LinkError) Error() string { return e.Link.String() + ": " + e.Err.Error() }

// Unwrap returns the cause.
func (e *LinkError) Unwrap() error { return e.Err }

// Timeout reports whether the peer failed to answer in time.
func (e *LinkError) Timeout() bool { return e.Reason == ReasonTimeout }
