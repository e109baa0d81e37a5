//go:build linux

package cm

import (
	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/verbs"
)

// device is the port that an id is bound to. It is opened only when needed, so
// that a request can be rejected, or a datagram service resolved, without it.
type device struct {
	guid  verbs.GUID // zero on many virtual functions
	index int
	port  uint8 // zero while the id has no device

	// Set by open.
	context                                  *verbs.Context
	maxResponderResources, maxInitiatorDepth uint8
}

var errNoDeviceYet = explain("the id has no device until it is resolved, or bound to an address of a device's own interface",
	ErrNoDevice, unix.ENODEV)

func (d *device) known() bool { return d.port != 0 }

func (d *device) open() error {
	if d.context != nil {
		return nil
	}
	if !d.known() {
		return errNoDeviceYet
	}
	context, err := verbs.OpenShared(d.guid, d.index)
	if err != nil {
		return err
	}
	attr := context.Attr()
	d.context = context
	d.maxResponderResources = uint8(min(attr.MaxResponderResources, MaxResponderResources))
	d.maxInitiatorDepth = uint8(min(attr.MaxInitiatorDepth, MaxInitiatorDepth))
	return nil
}

func (d *device) release() error {
	context := d.context
	if context == nil {
		return nil
	}
	d.context = nil
	return context.Release()
}

// Device returns the device on which to make the id's queue pair. A request has
// one, and so has an id that is resolved or bound to a specific address.
//
// All ids of the process on one device share its context. Do not close it: it
// stays open for as long as such an id, or any object made from it, does.
func (id *ID) Device() (*verbs.Context, error) {
	var context *verbs.Context
	err := id.do("open device", func() error {
		err := id.device.open()
		context = id.device.context
		return err
	})
	return context, err
}

// Port returns the number of the id's port on its device, or 0 if it has none.
func (id *ID) Port() uint8 {
	id.mu.Lock()
	defer id.mu.Unlock()
	return id.device.port
}
