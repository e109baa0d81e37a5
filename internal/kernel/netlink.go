//go:build linux

package kernel

import (
	"encoding/binary"
	"iter"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/internal/abi"
)

var native = binary.NativeEndian

// identify fills in each device's index and driver id from RDMA netlink
// (drivers/infiniband/core/nldev.c).
func identify(devices []Device) error {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.NETLINK_RDMA)
	if err != nil {
		return err
	}
	defer unix.Close(fd)

	replies, err := nldev(fd, abi.RDMA_NLDEV_CMD_GET, unix.NLM_F_DUMP, nil)
	if err != nil {
		return err
	}
	indexes := map[string]uint32{}
	for _, r := range replies {
		name := findAttr(r, abi.RDMA_NLDEV_ATTR_DEV_NAME)
		indexes[unix.ByteSliceToString(name)] = abi.Decode[uint32](findAttr(r, abi.RDMA_NLDEV_ATTR_DEV_INDEX))
	}
	for i := range devices {
		d := &devices[i]
		index, ok := indexes[d.Name]
		if !ok {
			return unix.ENODEV
		}
		d.Index = index
		req := appendAttr(nil, abi.RDMA_NLDEV_ATTR_DEV_INDEX, abi.Bytes(&index))
		req = appendAttr(req, abi.RDMA_NLDEV_ATTR_CHARDEV_TYPE, []byte("uverbs\x00"))
		replies, err := nldev(fd, abi.RDMA_NLDEV_CMD_GET_CHARDEV, 0, req)
		if err != nil {
			return err
		}
		d.Driver = abi.Decode[uint32](findAttr(replies[0], abi.RDMA_NLDEV_ATTR_UVERBS_DRIVER_ID))
	}
	return nil
}

// nldev sends one request and returns the payloads of its replies: exactly one
// unless flags asks for a dump.
func nldev(fd int, op, flags uint16, attrs []byte) ([][]byte, error) {
	hdr := unix.NlMsghdr{
		Len:   uint32(unix.SizeofNlMsghdr + len(attrs)),
		Type:  abi.RDMA_NL_NLDEV<<10 | op,
		Flags: unix.NLM_F_REQUEST | flags,
	}
	if err := unix.Sendto(fd, append(abi.Bytes(&hdr), attrs...), 0, &unix.SockaddrNetlink{}); err != nil {
		return nil, err
	}
	var replies [][]byte
	for {
		// The kernel queues each reply before the call that provoked it returns.
		buf := make([]byte, 32<<10)
		n, _, err := unix.Recvfrom(fd, buf, unix.MSG_DONTWAIT)
		if err != nil {
			return nil, err
		}
		msgs, err := syscall.ParseNetlinkMessage(buf[:n])
		if err != nil {
			return nil, err
		}
		for _, m := range msgs {
			switch {
			case m.Header.Type == unix.NLMSG_ERROR:
				return nil, unix.Errno(-abi.Decode[int32](m.Data))
			case flags&unix.NLM_F_DUMP == 0:
				return [][]byte{m.Data}, nil
			case m.Header.Type == unix.NLMSG_DONE:
				return replies, nil
			}
			replies = append(replies, m.Data)
		}
	}
}

func appendAttr(b []byte, typ uint16, value []byte) []byte {
	b = native.AppendUint16(b, uint16(unix.SizeofNlAttr+len(value)))
	b = native.AppendUint16(b, typ)
	b = append(b, value...)
	return append(b, make([]byte, -len(value)&3)...)
}

// attrs yields netlink attributes up to the first malformed one.
func attrs(b []byte) iter.Seq2[uint16, []byte] {
	return func(yield func(uint16, []byte) bool) {
		for len(b) >= unix.SizeofNlAttr {
			n := int(native.Uint16(b))
			if n < unix.SizeofNlAttr || n > len(b) || !yield(native.Uint16(b[2:]), b[unix.SizeofNlAttr:n]) {
				return
			}
			b = b[min((n+3)&^3, len(b)):]
		}
	}
}

func findAttr(b []byte, want uint16) []byte {
	for typ, value := range attrs(b) {
		if typ == want {
			return value
		}
	}
	return nil
}
