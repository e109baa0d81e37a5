//go:build linux

// Package kernel is the only way the module reaches the kernel's RDMA
// interfaces: device discovery, uverbs and rdma_cm. Tests replace it with [Use]
// to put a software device, a recorder or injected faults in the kernel's place.
//
// Requests and replies are the structs of package abi, passed as bytes. Callers
// leave their Response fields zero: framing and reply addresses are handled
// here. Failures are bare [syscall.Errno] values, or [os.ErrClosed] after
// Close. Every method may be called concurrently.
package kernel

import (
	"io"
	"sync/atomic"
	"time"

	"github.com/ringlane/ringlane/internal/abi"
)

// A Kernel gives access to RDMA devices and the connection manager.
type Kernel interface {
	// Devices lists the devices that have a uverbs node. A host without RDMA has none.
	Devices() ([]Device, error)
	// Attribute reads a file below the device's sysfs directory, such as
	// "fw_ver" or "ports/1/pkeys/0", without its trailing newline.
	Attribute(d Device, name string) (string, error)
	// OpenVerbs opens the device's uverbs node. It sends no command.
	OpenVerbs(d Device) (Verbs, error)
	// OpenCM opens an rdma_cm event channel.
	//
	// The kernel answers EACCES unless the calling thread shares its credentials
	// with the one that opened the channel, and after syscall.Setuid no two
	// threads do. A pinned channel is opened and written by one thread of its own.
	OpenCM(pinned bool) (CM, error)
}

// A Device is an entry of /sys/class/infiniband_verbs.
type Device struct {
	Name     string // such as "mlx5_0"
	Node     string // such as "/dev/infiniband/uverbs0"
	GUID     uint64 // the node GUID as a number; abi structs hold it big-endian
	Index    uint32 // the kernel's ibdev_index, never reused while the device exists
	Driver   uint32 // an abi.RDMA_DRIVER_ constant
	ABI      int    // the driver's ABI version
	NodeType int    // 1 for InfiniBand and RoCE adapters, 4 for iWARP
}

// Verbs is an open uverbs node. Closing it destroys the objects made through it.
type Verbs interface {
	// Command runs an abi.IB_USER_VERBS_CMD_ command, or an extended one if op
	// has abi.IB_USER_VERBS_CMD_FLAG_EXTENDED. Any of the buffers may be empty.
	Command(op uint32, req, resp, driverReq, driverResp []byte) error
	// Method calls a method of the ioctl interface and fills in its outputs.
	Method(object, method uint16, attrs []Attr) error
	// Doorbell sends POST_SEND with no requests, which is how software devices
	// learn of new work. It does not allocate.
	Doorbell(qpHandle uint32) error
	// GIDs returns the entries in use in the GID tables of all ports.
	GIDs() ([]abi.GIDEntry, error)
	// Map maps pages of the device, shared, with the given unix.PROT_ bits.
	Map(offset int64, size, prot int) (Mapping, error)
	// Events takes over a descriptor that GET_CONTEXT or CREATE_COMP_CHANNEL returned.
	Events(fd uint32) (Events, error)
	io.Closer
}

// An Attr is an argument of [Verbs.Method]. It has In, or Out, or neither.
type Attr struct {
	ID  uint16
	In  []byte
	Out []byte
	// Handle names an object when In and Out are nil. A method that creates
	// the object stores the new handle here.
	Handle uint64
}

// A Mapping is device memory. *mmap.Mapping is one.
type Mapping interface {
	Bytes() []byte
	io.Closer
}

// Events is a completion or async event descriptor. Read returns one event, and
// waits in the netpoller for it. Deadlines and Close act as on an *os.File,
// which is one. After the device is removed, Read gives EIO.
type Events interface {
	io.ReadCloser
	SetReadDeadline(t time.Time) error
}

// CM is an open rdma_cm event channel. Closing it destroys its ids.
type CM interface {
	// Command runs an abi.RDMA_USER_CM_CMD_ command other than those below.
	Command(op uint32, req, resp []byte) error
	// SetOption runs SET_OPTION.
	SetOption(id, level, name uint32, value []byte) error
	// Migrate moves an id and its queued events here from another channel, and
	// returns how many of its events were reported there.
	Migrate(id uint32, from CM) (reported uint32, err error)
	// Event runs GET_EVENT, waiting in the netpoller until there is one, the
	// deadline passes (os.ErrDeadlineExceeded) or the channel is closed.
	Event(resp *abi.UCMEventResp) error
	// Poll runs GET_EVENT once, whatever the deadline. With no event it gives EAGAIN.
	Poll(resp *abi.UCMEventResp) error
	SetReadDeadline(t time.Time) error
	io.Closer
}

var replacement atomic.Pointer[Kernel]

// Current returns the kernel in use: the host's, unless a test has replaced it.
// What was opened through a Kernel stays with it.
func Current() Kernel {
	if k := replacement.Load(); k != nil {
		return *k
	}
	return host{sysfs: "/sys"}
}

// Use makes k the current kernel of the whole process until restore is called.
// k must be comparable, as a pointer is: caches are keyed by it.
func Use(k Kernel) (restore func()) {
	previous := replacement.Swap(&k)
	return func() { replacement.Store(previous) }
}
