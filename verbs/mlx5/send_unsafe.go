//go:build linux && (amd64 || arm64)

package mlx5

import (
	"unsafe"

	"github.com/ringlane/ringlane/verbs/provider"
)

// maxCommonInline is about where the runtime's copy overtakes a simple loop.
const maxCommonInline = 256

// appendCommon is check and append for the requests that most traffic consists
// of: connected sends and writes with one SGE or a short inline payload, that do
// not cross the ring's end. It stops at any other, and returns how many it took.
//
// It makes no call and checks the ring's bounds once per request.
func (s *sendQueue) appendCommon(wrs []provider.SendWR) (n int) {
	if s.typ == provider.UD {
		return 0
	}
	for ; n < len(wrs); n++ {
		wr := &wrs[n]
		length, index := uint(len(wr.Inline)), uint(s.block)&uint(len(s.sent)-1)
		if wr.Op > provider.OpSendImm {
			break
		}
		header := uint(segmentSize)
		if wr.Op < provider.OpSend {
			header += segmentSize
		}
		size := header + segmentSize
		if length == 0 {
			if len(wr.SGL) != 1 || wr.SGL[0].Length-1 >= provider.MaxMessage || s.cap.MaxSendSGE == 0 {
				break
			}
		} else {
			size = header + (inlineHeader+length+segmentSize-1)&^(segmentSize-1)
			if len(wr.SGL) != 0 || length > s.commonInline || index*blockSize+size > uint(len(s.ring)) {
				break
			}
		}

		// s.sent has an element for each block, so index is within both.
		e := (*[blockSize]byte)(unsafe.Add(unsafe.Pointer(unsafe.SliceData(s.ring)), index*blockSize))
		s.putControl(e, wr, s.block, uint32(size/segmentSize))
		s.last, s.block, s.posted = uint32(index*blockSize), s.block+uint32(size+blockSize-1)/blockSize, s.posted+1
		s.sent[index] = sent{wr.ID, s.posted}
		if header > segmentSize {
			putRemote(e, wr)
		}
		data := unsafe.Add(unsafe.Pointer(e), header)
		if length == 0 {
			putData((*[segmentSize]byte)(data)[:], &wr.SGL[0])
			continue
		}
		*(*uint32)(data) = bigEndian(uint32(length) | inlineFlag)

		// The last piece overlaps the one before, so nothing past the payload is touched.
		to, from := unsafe.Add(data, inlineHeader), unsafe.Pointer(unsafe.SliceData(wr.Inline))
		switch {
		case length >= 32:
			for i := uint(0); i < length-32; i += 32 {
				move[[16]byte](to, from, i)
				move[[16]byte](to, from, i+16)
			}
			move[[16]byte](to, from, length-32)
			move[[16]byte](to, from, length-16)
		case length >= 16:
			move[[16]byte](to, from, 0)
			move[[16]byte](to, from, length-16)
		case length >= 8:
			move[[8]byte](to, from, 0)
			move[[8]byte](to, from, length-8)
		default:
			for i := range length {
				move[byte](to, from, i)
			}
		}
	}
	return n
}

func move[T byte | [8]byte | [16]byte](to, from unsafe.Pointer, offset uint) {
	*(*T)(unsafe.Add(to, offset)) = *(*T)(unsafe.Add(from, offset))
}
