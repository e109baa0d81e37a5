//go:build linux

package model

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strconv"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/internal/abi"
	"github.com/ringlane/ringlane/internal/kernel"
	"github.com/ringlane/ringlane/internal/testing/model/wire"
)

// A client is this process's connection to the model, and its [kernel.Kernel].
// Calls block the thread, as system calls do, and the frequent ones do not allocate.
type client struct {
	machine Machine // set by hello

	mu     sync.Mutex
	socket int   // -1 once closed
	broken error // why there is no model, if there is none
	packet [wire.MaxPacket]byte
}

// connect opens a connection to the model at address. It does not wait for the model to run.
func connect(address string) (*client, error) {
	socket, err := unix.Socket(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	name, _, _ := strings.Cut(address, ",")
	if err := unix.Connect(socket, &unix.SockaddrUnix{Name: name}); err != nil {
		return nil, errors.Join(err, unix.Close(socket))
	}
	return &client{socket: socket}, nil
}

// hello presents the secret in address, and lets the model reach this process's memory.
func (c *client) hello(address string) error {
	_, secret, _ := strings.Cut(address, ",")
	machine := make([]byte, wire.MaxPacket/2)
	pid, err := c.do(&call{op: wire.Hello, in: [2][]byte{[]byte(secret)}, out: [2][]byte{machine}})
	if err != nil {
		return err
	}
	// This fails on kernels without Yama, which do not need it.
	_ = unix.Prctl(unix.PR_SET_PTRACER, uintptr(pid), 0, 0, 0)
	return json.Unmarshal([]byte(unix.ByteSliceToString(machine)), &c.machine)
}

func (c *client) close() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.socket < 0 {
		return os.ErrClosed
	}
	socket := c.socket
	c.socket, c.broken = -1, unix.EIO
	return unix.Close(socket)
}

type call struct {
	op      wire.Op
	file    uint32
	args    [3]uint64
	in, out [2][]byte
}

// do makes a call and returns its value, or the descriptor that its reply carries.
func (c *client) do(call *call) (uint64, error) {
	req := wire.Request{Op: call.op, File: call.file, Args: call.args}
	for i := range 2 {
		req.In[i], req.Out[i] = uint32(len(call.in[i])), uint32(len(call.out[i]))
	}
	if header := len(abi.Bytes(&req)); header+int(max(req.In[0]+req.In[1], req.Out[0]+req.Out[1])) > wire.MaxPacket {
		return 0, unix.E2BIG
	}
	var reply wire.Reply
	defer func() { time.Sleep(time.Duration(reply.Delay)) }() // while other calls go on
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.broken != nil {
		return 0, c.broken
	}
	packet := append(append(append(c.packet[:0], abi.Bytes(&req)...), call.in[0]...), call.in[1]...)
	attached, err := c.exchange(packet, call.op == wire.Map || call.op == wire.Readiness)
	if err != nil {
		return 0, err
	}
	reply = abi.Decode[wire.Reply](c.packet[:])
	if reply.Errno != 0 {
		return 0, unix.Errno(reply.Errno)
	}
	outputs := c.packet[len(abi.Bytes(&reply)):]
	copy(call.out[1], outputs[copy(call.out[0], outputs):])
	if attached >= 0 {
		return uint64(attached), nil
	}
	return reply.Value, nil
}

// exchange sends a request and puts its reply in c.packet. It returns the descriptor attached to that, or -1.
func (c *client) exchange(request []byte, wantDescriptor bool) (int, error) {
	n, err := uninterrupted(func() (int, error) { return unix.Write(c.socket, request) })
	var rights []byte
	var flags int
	if err == nil {
		n, err = uninterrupted(func() (n int, err error) {
			if !wantDescriptor {
				return unix.Read(c.socket, c.packet[:])
			}
			var size int
			rights = make([]byte, unix.CmsgSpace(4))
			n, size, flags, _, err = unix.Recvmsg(c.socket, c.packet[:], rights, unix.MSG_CMSG_CLOEXEC)
			rights = rights[:size]
			return n, err
		})
	}
	switch {
	case err != nil || n == 0:
		c.broken = fmt.Errorf("the device model has ended: %w", unix.EIO)
		return -1, c.broken
	case flags&unix.MSG_CTRUNC != 0:
		return -1, unix.EMFILE
	case len(rights) == 0:
		return -1, nil
	}
	return int(abi.Decode[int32](rights[unix.CmsgLen(0):])), nil
}

func uninterrupted(f func() (int, error)) (int, error) {
	for {
		if n, err := f(); err != unix.EINTR {
			return n, err
		}
	}
}

func (c *client) Devices() (devices []kernel.Device, err error) {
	list := make([]wire.Listing, wire.MaxCards)
	n, err := c.do(&call{op: wire.Devices, out: [2][]byte{abi.SliceBytes(list)}})
	for _, l := range list[:n] {
		devices = append(devices, kernel.Device{
			Name: wire.CardName(int(l.Card)), Node: fmt.Sprint("/dev/infiniband/uverbs", l.Card), GUID: l.GUID, Index: l.Index,
			Driver: abi.RDMA_DRIVER_MLX5, ABI: abi.MLX5_IB_UVERBS_ABI_VERSION, NodeType: abi.RDMA_NODE_IB_CA,
		})
	}
	return devices, err
}

// cardOf returns the number in a device's name, or 0 if it has none.
func cardOf(d kernel.Device) int {
	n, _ := strconv.Atoi(strings.TrimPrefix(d.Name, "mlx5_"))
	return n
}

// Pinning serves [kernel.CurrentPinning].
func (c *client) Pinning() kernel.Pinning {
	return kernel.Pinning{PageSize: cmp.Or(c.machine.PageSize, os.Getpagesize()), MayShare: c.machine.PinsZeroPage}
}

var attributes = map[string]string{
	"fw_ver":          "16.35.0000",
	"node_desc":       "software model",
	"ports/1/pkeys/0": "0xffff",
}

func (c *client) Attribute(d kernel.Device, name string) (string, error) {
	if name == "device/numa_node" {
		return strconv.Itoa(c.machine.Cards[cardOf(d)].NUMANode), nil
	}
	if value, ok := attributes[name]; ok {
		return value, nil
	}
	return "", fs.ErrNotExist
}

func (c *client) OpenVerbs(d kernel.Device) (kernel.Verbs, error) {
	number, err := c.do(&call{op: wire.OpenVerbs, args: [3]uint64{uint64(cardOf(d))}})
	if err != nil {
		return nil, err
	}
	return &verbsFile{file{client: c, number: uint32(number)}}, nil
}

func (c *client) OpenCM(bool) (kernel.CM, error) {
	number, err := c.do(&call{op: wire.OpenCM})
	if err != nil {
		return nil, err
	}
	events, err := c.openEvents(uint32(number))
	if err != nil {
		return nil, err
	}
	return cmFile{events}, nil
}
