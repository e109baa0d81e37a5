//go:build linux

// Package uverbs implements the part of a provider that is the same on every
// device: the kernel's set-up commands. A native provider embeds these types,
// passes its driver's data to the New functions, and adds the data path.
//
// Each Close destroys the kernel's object, and succeeds also if the kernel did
// so already because the device is gone. Free the object's memory after it.
package uverbs

import (
	"encoding/binary"
	"errors"
	"fmt"
	"syscall"

	"github.com/ringlane/ringlane/internal/abi"
	"github.com/ringlane/ringlane/internal/kernel"
	"github.com/ringlane/ringlane/verbs/provider"
)

// Driver holds the driver's own part of a command. Either may be empty.
type Driver struct{ Req, Resp []byte }

// A Context is a provider.Context but for AllocPD and CreateCQ.
type Context struct {
	File kernel.Verbs

	kernel  kernel.Kernel
	device  kernel.Device
	async   kernel.Events
	vectors int
}

// Open opens the device and sends GET_CONTEXT.
func Open(d provider.Device, drv Driver) (*Context, error) {
	c := &Context{kernel: kernel.Current(), device: kernel.Device(d)}
	var err error
	if c.File, err = c.kernel.OpenVerbs(c.device); err != nil {
		return nil, err
	}
	resp, err := call[abi.GetContextResp](c, abi.IB_USER_VERBS_CMD_GET_CONTEXT, abi.GetContext{}, drv)
	if err == nil {
		c.async, err = c.File.Events(resp.AsyncFD)
	}
	if err != nil {
		return nil, errors.Join(err, c.File.Close())
	}
	c.vectors = max(int(resp.NumCompVectors), 1)
	return c, nil
}

// none is the reply of a command that has none.
type none struct{}

func call[Resp, Req any](c *Context, op uint32, req Req, drv Driver) (Resp, error) {
	var resp Resp
	err := c.File.Command(op, abi.Bytes(&req), abi.Bytes(&resp), drv.Req, drv.Resp)
	return resp, err
}

// send runs a command whose reply is of no interest.
func send[Resp, Req any](c *Context, op uint32, req Req) error {
	_, err := call[Resp](c, op, req, Driver{})
	return err
}

// destroy is send for commands that undo something. They give EIO once the kernel
// has taken the device away, and every object with it, which counts as success.
// A firmware fault gives EIO too, but then the object and its pinned memory remain.
//
// The replies count the events already read. That lets a C library wait until
// nobody holds an event's pointer; tokens that are never reused need no wait.
func destroy[Resp, Req any](c *Context, op uint32, req Req) error {
	err := send[Resp](c, op, req)
	if errors.Is(err, syscall.EIO) && c.removed() {
		return nil
	}
	return err
}

// removed sends a command that the kernel answers without the firmware, for as long as it has the device.
func (c *Context) removed() bool {
	return errors.Is(send[abi.QueryDeviceResp](c, abi.IB_USER_VERBS_CMD_QUERY_DEVICE, abi.QueryDevice{}), syscall.EIO)
}

// Close closes the device and ends NextEvent.
func (c *Context) Close() error { return errors.Join(c.async.Close(), c.File.Close()) }

// NextEvent implements provider.Context.
func (c *Context) NextEvent() (provider.EventKind, uint64, error) {
	var e abi.AsyncEventDesc
	_, err := c.async.Read(abi.Bytes(&e))
	return provider.EventKind(e.EventType), e.Element, err
}

// QueryDevice implements provider.Context.
func (c *Context) QueryDevice() (provider.DeviceAttr, error) {
	r, err := call[abi.QueryDeviceResp](c, abi.IB_USER_VERBS_CMD_QUERY_DEVICE, abi.QueryDevice{}, Driver{})
	if err != nil {
		return provider.DeviceAttr{}, err
	}
	firmware, _ := c.kernel.Attribute(c.device, "fw_ver")
	if firmware == "" {
		firmware = fmt.Sprintf("%d.%d.%d", uint16(r.FWVer>>32), uint16(r.FWVer>>16), uint16(r.FWVer))
	}
	return provider.DeviceAttr{
		Firmware:        firmware,
		GUID:            provider.GUID(binary.BigEndian.Uint64(abi.Bytes(&r.NodeGUID))),
		SystemImageGUID: provider.GUID(binary.BigEndian.Uint64(abi.Bytes(&r.SysImageGUID))),
		VendorID:        r.VendorID, PartID: r.VendorPartID, HardwareVersion: r.HWVer,
		Flags: r.DeviceCapFlags, Ports: int(r.PhysPortCnt),
		MaxMRSize: r.MaxMRSize, PageSizes: r.PageSizeCap,
		MaxQP: int(r.MaxQP), MaxQPWR: int(r.MaxQPWR), MaxSGE: int(r.MaxSGE), MaxReadSGE: int(r.MaxSGERD),
		MaxCQ: int(r.MaxCQ), MaxCQE: int(r.MaxCQE), MaxMR: int(r.MaxMR), MaxPD: int(r.MaxPD), MaxAH: int(r.MaxAH),
		MaxSRQ: int(r.MaxSRQ), MaxSRQWR: int(r.MaxSRQWR), MaxSRQSGE: int(r.MaxSRQSGE),
		MaxResponderResources: int(r.MaxQPRDAtom), MaxInitiatorDepth: int(r.MaxQPInitRDAtom),
		Atomics:            r.AtomicCap != 0,
		MaxMulticastGroups: int(r.MaxMcastGrp), MaxMulticastQPsInGroup: int(r.MaxMcastQPAttach),
		MaxPKeys: int(r.MaxPkeys), AckDelay: r.LocalCaAckDelay, CompVectors: c.vectors,
	}, nil
}

// QueryPort implements provider.Context.
func (c *Context) QueryPort(port uint8) (provider.PortAttr, error) {
	r, err := call[abi.QueryPortResp](c, abi.IB_USER_VERBS_CMD_QUERY_PORT, abi.QueryPort{PortNum: port}, Driver{})
	return provider.PortAttr{
		State:     provider.PortState(r.State),
		LinkLayer: max(provider.LinkLayer(r.LinkLayer), provider.InfiniBand), // unspecified means InfiniBand
		MaxMTU:    provider.MTU(r.MaxMTU), ActiveMTU: provider.MTU(r.ActiveMTU), MaxMessage: r.MaxMsgSz,
		Flags: r.PortCapFlags, GRHRequired: r.Flags&abi.IB_UVERBS_QPF_GRH_REQUIRED != 0,
		GIDTableLen: int(r.GIDTblLen), PKeyTableLen: int(r.PkeyTblLen),
		LID: r.LID, SMLID: r.SMLID, LMC: r.LMC, SMSL: r.SMSL, SubnetTimeout: r.SubnetTimeout,
		Width: r.ActiveWidth, Speed: r.ActiveSpeed, PhysState: r.PhysState,
		BadPKeys: r.BadPkeyCntr, QKeyViolations: r.QkeyViolCntr,
	}, err
}

// GIDs implements provider.Context.
func (c *Context) GIDs() ([]provider.GIDEntry, error) {
	raw, err := c.File.GIDs()
	if errors.Is(err, syscall.EPROTONOSUPPORT) {
		return nil, fmt.Errorf("%w: %w (listing GIDs needs Linux 5.10; on an older kernel use the libibverbs provider)", errors.ErrUnsupported, err)
	}
	var entries []provider.GIDEntry
	for _, e := range raw {
		entries = append(entries, provider.GIDEntry{
			GID:  provider.GID(abi.Bytes(&e.GID)),
			Port: uint8(e.PortNum), Index: int(e.GIDIndex), Type: provider.GIDType(e.GIDType), IfIndex: int(e.NetdevIfindex),
		})
	}
	return entries, err
}

type channel struct {
	kernel.Events
	fd    uint32
	event abi.CompEventDesc
}

// CreateChannel implements provider.Context.
func (c *Context) CreateChannel() (provider.Channel, error) {
	r, err := call[abi.CreateCompChannelResp](c, abi.IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL, abi.CreateCompChannel{}, Driver{})
	if err != nil {
		return nil, err
	}
	events, err := c.File.Events(r.FD)
	if err != nil {
		return nil, err
	}
	return &channel{Events: events, fd: r.FD}, nil
}

func (ch *channel) Next() (provider.Token, error) {
	_, err := ch.Read(abi.Bytes(&ch.event))
	return provider.Token(ch.event.CQHandle), err
}
