//go:build linux

package libibverbs

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"runtime"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/verbs"
	"github.com/ringlane/ringlane/verbs/provider"
)

// Name is the provider's name, for verbs.Device.OpenWith and RINGLANE_PROVIDER.
const Name = "libibverbs"

func init() { provider.Register(provider.Provider{Name: Name, Open: open}) }

// An object is something that the library made.
type object struct {
	*library
	ptr     cptr
	destroy function
	device  cptr // the context that it belongs to
}

func (o *object) Close() error { return o.unlessGone(o.do(o.destroy, o.ptr)) }

// unlessGone drops the error of undoing something that went with its device. A
// firmware fault gives EIO too, but does not fail a query of the kernel's GID cache.
func (o *object) unlessGone(err error) error {
	if errors.Is(err, syscall.EIO) {
		if _, queryErr := o.gids(); errors.Is(queryErr, syscall.EIO) {
			return nil
		}
	}
	return err
}

// newObject calls a function that makes an object of o.
func (o *object) newObject(create, destroy function, args ...uintptr) (object, error) {
	ptr, err := o.create(create, append([]uintptr{o.ptr}, args...)...)
	return object{o.library, ptr, destroy, o.device}, err
}

type context struct {
	object
	ops   *ibvContextOps
	async *eventFile
}

func open(d provider.Device) (provider.Context, error) {
	l, err := systemLibrary()
	if err != nil {
		return nil, err
	}
	// The library would hide this reason behind that of its next attempt.
	if err := unix.Faccessat(unix.AT_FDCWD, d.Node, unix.R_OK|unix.W_OK, unix.AT_EACCESS); err != nil {
		return nil, err
	}
	list, err := l.create(l.getDeviceList, 0)
	if err != nil {
		return nil, fmt.Errorf("libibverbs: list devices: %w", err)
	}
	defer l.freeDeviceList.call(list)
	for entry := list; *at[cptr](entry) != 0; entry += 8 {
		device := object{library: l, ptr: *at[cptr](entry)}
		if goString(l.getDeviceName.call(device.ptr)) != d.Name {
			continue
		}
		o, err := device.newObject(l.openDevice, l.closeDevice)
		if err != nil {
			return nil, err
		}
		c := &context{object: o, ops: &at[ibvContext](o.ptr).ops}
		c.device = o.ptr
		if c.async, err = watch(at[ibvContext](o.ptr).asyncFd); err != nil {
			return nil, errors.Join(err, o.do(o.destroy, o.ptr))
		}
		return c, nil
	}
	return nil, fmt.Errorf("%w: libibverbs has no driver for it (install ibverbs-providers, or the vendor's)", verbs.ErrNoProvider)
}

func (c *context) Close() error { return errors.Join(c.async.Close(), c.do(c.destroy, c.ptr)) }

func (c *context) QueryDevice() (provider.DeviceAttr, error) {
	var a ibvDeviceAttr
	err := c.do(c.queryDevice, c.ptr, ref(&a))
	return provider.DeviceAttr{
		Firmware:        unix.ByteSliceToString(a.fwVer[:]),
		GUID:            provider.GUID(binary.BigEndian.Uint64(a.nodeGuid[:])),
		SystemImageGUID: provider.GUID(binary.BigEndian.Uint64(a.sysImageGuid[:])),
		VendorID:        a.vendorId, PartID: a.vendorPartId, HardwareVersion: a.hwVer,
		Flags: a.deviceCapFlags, Ports: int(a.physPortCnt), MaxMRSize: a.maxMrSize, PageSizes: a.pageSizeCap,
		MaxQP: int(a.maxQp), MaxQPWR: int(a.maxQpWr), MaxSGE: int(a.maxSge), MaxReadSGE: int(a.maxSgeRd),
		MaxCQ: int(a.maxCq), MaxCQE: int(a.maxCqe), MaxMR: int(a.maxMr), MaxPD: int(a.maxPd), MaxAH: int(a.maxAh),
		MaxSRQ: int(a.maxSrq), MaxSRQWR: int(a.maxSrqWr), MaxSRQSGE: int(a.maxSrqSge),
		MaxResponderResources: int(a.maxQpRdAtom), MaxInitiatorDepth: int(a.maxQpInitRdAtom),
		Atomics:            a.atomicCap != 0,
		MaxMulticastGroups: int(a.maxMcastGrp), MaxMulticastQPsInGroup: int(a.maxMcastQpAttach),
		MaxPKeys: int(a.maxPkeys), AckDelay: a.localCaAckDelay, CompVectors: c.vectors(),
	}, err
}

func (c *context) QueryPort(port uint8) (provider.PortAttr, error) {
	var a ibvPortAttr
	err := c.do(c.queryPort, c.ptr, uintptr(port), ref(&a))
	return provider.PortAttr{
		State: provider.PortState(a.state), LinkLayer: cmp.Or(provider.LinkLayer(a.linkLayer), provider.InfiniBand),
		MaxMTU: provider.MTU(a.maxMtu), ActiveMTU: provider.MTU(a.activeMtu), MaxMessage: a.maxMsgSz,
		Flags: a.portCapFlags, GRHRequired: a.flags&ibvQpfGrhRequired != 0,
		GIDTableLen: int(a.gidTblLen), PKeyTableLen: int(a.pkeyTblLen),
		LID: a.lid, SMLID: a.smLid, LMC: a.lmc, SMSL: a.smSl, SubnetTimeout: a.subnetTimeout,
		Width: a.activeWidth, Speed: a.activeSpeed, PhysState: a.physState,
		BadPKeys: a.badPkeyCntr, QKeyViolations: a.qkeyViolCntr,
	}, err
}

func (c *context) GIDs() ([]provider.GIDEntry, error) { return c.gids() }

func (o *object) gids() ([]provider.GIDEntry, error) {
	entrySize := uintptr(binary.Size(ibvGidEntry{}))
	var n int64
	for _, room := range []uintptr{64, 0xffff / entrySize} { // too little is EINVAL
		table := make([]ibvGidEntry, room)
		if n = int64(o.queryGIDTable.call(o.device, ref(&table[0]), room, 0, entrySize)); n < 0 {
			runtime.KeepAlive(table)
			continue
		}
		var entries []provider.GIDEntry
		for _, e := range table[:n] {
			entries = append(entries, provider.GIDEntry{
				GID: e.gid, Port: uint8(e.portNum), Index: int(e.gidIndex), Type: provider.GIDType(e.gidType), IfIndex: int(e.ndevIfindex),
			})
		}
		return entries, nil
	}
	return nil, syscall.Errno(-n)
}

func (c *context) vectors() int { return max(int(at[ibvContext](c.ptr).numCompVectors), 1) }
