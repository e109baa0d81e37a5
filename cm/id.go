//go:build linux

package cm

import (
	"cmp"
	"errors"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/internal/abi"
	"github.com/ringlane/ringlane/internal/kernel"
	"github.com/ringlane/ringlane/verbs"
)

// Config describes a new id. The zero value is a reliable connection.
type Config struct {
	// PortSpace is PortSpaceTCP if zero.
	PortSpace PortSpace
	// QPType, if zero, is UD in the UDP and IPoIB port spaces and RC in the
	// others. Only the IB port space allows another choice. Connect sends a
	// SIDR request for UD and a connection request otherwise.
	QPType verbs.QPType
	// Context is the caller's own value, which every event of the id carries.
	Context any
	// Handler, if not nil, receives the id's events in place of NextEvent.
	Handler Handler
}

// ID is a communication identifier, the connection manager's socket: a listener,
// one end of a connection, or a datagram endpoint.
type ID struct {
	uid    uint64
	handle uint32 // the kernel's name for the id
	space  PortSpace
	qpType verbs.QPType

	orphaned error // why the kernel id did not survive a reopen; guarded by channel.io

	backlog backlog

	inboxMu sync.Mutex
	inbox   []incoming // read from the kernel and not yet served
	paused  bool       // while a worker prepares the first of them

	serving sync.Mutex // held while an event is served, its handler included
	thread  threadMark // set while the handler runs

	mu            sync.Mutex // held across commands, so that none uses handle after Close
	channel       *Channel
	closed        bool
	failure       error // why every call fails: ErrClosed, or what was lost
	context       any
	handler       Handler
	waiters       []*waiter
	queue         []Event // for NextEvent
	local, remote Addr
	device        device
	qp            *verbs.QP
	qpConfig      QPConfig
	qpPlace       qpPlace
	groups        map[uint64]*Group
	connection
}

// NewID creates an id on the channel.
func (c *Channel) NewID(config Config) (*ID, error) {
	id, err := c.newID(config)
	return id, opError("create id", Addr{}, err)
}

func (c *Channel) newID(config Config) (*ID, error) {
	space := cmp.Or(config.PortSpace, PortSpaceTCP)
	qpType, err := space.qpType(config.QPType)
	if err != nil {
		return nil, err
	}
	id := &ID{
		uid: lastUID.Add(1), space: space, qpType: qpType,
		channel: c, context: config.Context, handler: config.Handler,
	}
	err = c.use(func(file kernel.CM) error {
		req := abi.UCMCreateID{UID: id.uid, Ps: uint16(space), QPType: uint8(qpType)}
		var resp abi.UCMCreateIDResp
		if err := file.Command(abi.RDMA_USER_CM_CMD_CREATE_ID, abi.Bytes(&req), abi.Bytes(&resp)); err != nil {
			return err
		}
		id.handle = resp.ID
		if err := c.register(id.uid, id); err != nil {
			return errors.Join(err, destroy(file, id.handle))
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	return id, nil
}

// qpType checks a choice of queue pair, which the kernel would silently override.
func (s PortSpace) qpType(want verbs.QPType) (verbs.QPType, error) {
	usual := verbs.RC
	switch s {
	case PortSpaceUDP, PortSpaceIPoIB:
		usual = verbs.UD
	case PortSpaceTCP:
	case PortSpaceIB:
		if want == verbs.UC || want == verbs.UD {
			return want, nil
		}
	default:
		return 0, invalid("unknown %v", s)
	}
	if want != 0 && want != usual {
		return 0, invalid("port space %v cannot have %v queue pairs; PortSpaceIB takes RC, UC and UD", s, want)
	}
	return usual, nil
}

// Close destroys the id, which disconnects or rejects its peer, leaves its
// groups and ends its calls with [ErrClosed]. Its queue pair stays the caller's.
//
// No event of the id is delivered once Close has returned. To that end it waits
// for a handler that is running for the id, unless that handler is the caller;
// so do not hold a lock that the handler takes. Closing again does nothing.
func (id *ID) Close() error { return id.closeOn(nil) }

// closeOn closes the id if it is still on channel c, or on any if c is nil.
func (id *ID) closeOn(c *Channel) error {
	id.mu.Lock()
	if c != nil && c != id.channel {
		id.mu.Unlock()
		return nil
	}
	requests, err := id.release()
	id.mu.Unlock()

	for _, request := range requests {
		err = errors.Join(err, request.Close())
	}
	if !id.thread.isCaller() {
		id.serving.Lock()
		defer id.serving.Unlock()
	}
	return opError("close", Addr{}, err)
}

// release frees what the id holds, and returns the requests that nobody has taken.
func (id *ID) release() (requests []*ID, err error) {
	if id.closed {
		return nil, nil
	}
	for _, g := range id.groups {
		err = errors.Join(err, g.release())
	}
	c := id.channel
	destroyErr := c.use(func(file kernel.CM) error {
		var err error
		if id.orphaned == nil {
			err = destroy(file, id.handle)
		}
		if !errors.Is(err, unix.EACCES) { // else it is migrated first
			c.unregister(id.uid)
		}
		return err
	})
	c.unregister(id.uid)

	id.closed = true
	id.fail(ErrClosed)
	id.leaveBacklog()
	err = errors.Join(err, id.device.release())
	for _, event := range id.queue {
		if event.Type == EventConnectRequest {
			requests = append(requests, event.ID)
		}
	}
	id.queue, id.qp = nil, nil
	return requests, errors.Join(err, destroyErr)
}

// do runs an operation that does not wait.
func (id *ID) do(op string, f func() error) error {
	id.mu.Lock()
	defer id.mu.Unlock()
	if id.failure != nil {
		return opError(op, id.remote, id.failure)
	}
	err := f()
	return opError(op, id.remote, err)
}

// use calls f with the descriptor that holds the id. The caller holds mu, as for
// all unexported methods of ID that do not say otherwise.
func (id *ID) use(f func(kernel.CM) error) error {
	return id.channel.use(func(file kernel.CM) error {
		if id.orphaned != nil {
			return id.orphaned
		}
		return commandError(f(file))
	})
}

func (id *ID) command(op uint32, req, resp []byte) error {
	return id.use(func(file kernel.CM) error { return file.Command(op, req, resp) })
}

// commandError recognises how the kernel refuses an id whose device is gone.
func commandError(err error) error {
	if errors.Is(err, unix.ENXIO) {
		return errRemoved
	}
	return err
}

var errRemoved = explain("the RDMA device was removed; close the id and all that was made on its device", ErrDeviceRemoved, unix.ENXIO)

// PortSpace returns the id's port space.
func (id *ID) PortSpace() PortSpace { return id.space }

// QPType returns the type of queue pair that the id connects.
func (id *ID) QPType() verbs.QPType { return id.qpType }

// LocalAddr returns the address that the id is bound to, also after Close.
func (id *ID) LocalAddr() Addr {
	id.mu.Lock()
	defer id.mu.Unlock()
	return id.local
}

// RemoteAddr returns the address of the peer, also after Close.
func (id *ID) RemoteAddr() Addr {
	id.mu.Lock()
	defer id.mu.Unlock()
	return id.remote
}

// Context returns the value that the id's events carry.
func (id *ID) Context() any {
	id.mu.Lock()
	defer id.mu.Unlock()
	return id.context
}

// SetContext changes the value that later events carry. The id of a request
// starts with its listener's.
func (id *ID) SetContext(context any) {
	id.mu.Lock()
	defer id.mu.Unlock()
	id.context = context
}

// SetHandler changes where later events go; nil keeps them for NextEvent. The id
// of a request starts with its listener's handler, and has no events before
// Accept. Events that are already kept for NextEvent stay there.
func (id *ID) SetHandler(h Handler) {
	id.mu.Lock()
	defer id.mu.Unlock()
	id.handler = h
}
